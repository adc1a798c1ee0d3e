"""The operands of an expert's weight gradient, which sums over rows: FP8 tensor cores need that axis contiguous.

No scale may vary along it either. So an expert has one scale, the largest product of a token's scale and its row's,
and each token is multiplied by its own product's share of that. A power of two changes no value unless it underflows.

Zeros fill an expert's last tile. Every 16 rows come in the order 0 1 8 9, 2 3 10 11 and so on. That means nothing to a
sum, and is the order in which Hopper's product reads the operand that it transposes itself.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe.kernels.experts.buffers import TILE_ROWS, Schedule
from moe.kernels.fp8.buffers import Scaled
from moe.kernels.fp8.casts import magnitudes, woven
from moe.kernels.support import cdiv

_COLUMNS = 128


def transpose_tokens(tokens: Scaled, row_scales: Tensor, schedule: Schedule) -> tuple[Tensor, Tensor]:
    """[T, M] -> [tiles, M, TILE_ROWS], and the experts' scales [E]."""
    products, scales = torch.empty_like(row_scales), row_scales.new_empty(len(schedule.runs))
    gather = schedule.tokens, products, scales
    _expert_scales[(len(scales),)](*gather, tokens.scales, row_scales, schedule.runs, 4096, num_warps=32)
    return _transposed(tokens.values, gather, schedule), scales


def transpose_rows(rows: Tensor, schedule: Schedule) -> Tensor:
    """[R, N] -> [tiles, N, TILE_ROWS]"""
    return _transposed(rows, (None, None, None), schedule)


def _transposed(values: Tensor, gather: tuple, schedule: Schedule) -> Tensor:
    width = values.shape[1]
    result = values.new_empty(len(schedule.tiles), width, TILE_ROWS)
    _transpose[(len(result) * cdiv(width, _COLUMNS),)](
        result, values, *gather, schedule.tiles, schedule.totals, width, TILE_ROWS, _COLUMNS, num_warps=8, num_stages=1
    )
    return result


@triton.jit
def _expert_scales(
    row_tokens: tl.tensor,
    products: tl.tensor,
    scales: tl.tensor,
    token_scales: tl.tensor,
    row_scales: tl.tensor,
    runs: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """Fills `products` [R], of each row's scale and its token's, and `scales` [E] with each expert's largest."""
    record = runs + 4 * tl.program_id(0)
    expert, first, count = tl.load(record), tl.load(record + 1), tl.load(record + 2)
    largest = tl.full((ROWS,), 1 << 23, tl.int32)  # 2^-126, among `magnitudes`
    for step in range(0, count, ROWS):
        rows, live = first + step + tl.arange(0, ROWS), step + tl.arange(0, ROWS) < count
        tokens = tl.load(row_tokens + rows, live, other=0)
        product = tl.load(token_scales + tokens, live, other=0.0) * tl.load(row_scales + rows, live, other=0.0)
        tl.store(products + rows, product, live)
        largest = tl.maximum(largest, magnitudes(product))
    tl.store(scales + expert, tl.max(largest).to(tl.float32, bitcast=True))


@triton.jit
def _transpose(
    result: tl.tensor,
    source: tl.tensor,
    row_tokens: tl.tensor,
    products: tl.tensor,
    scales: tl.tensor,
    tiles: tl.tensor,
    totals: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`source` holds tokens, which are gathered and scaled, or rows if `row_tokens` is None."""
    across = tl.cdiv(WIDTH, COLUMNS)
    if row_tokens is None:
        tile, index = tl.program_id(0) // across, tl.program_id(0) % across
    else:  # every tile of a few columns at a time, so that the tokens stay in L2 for all their experts
        down = tl.num_programs(0) // across
        tile, index = tl.program_id(0) % down, tl.program_id(0) // down
    columns = index * COLUMNS + tl.arange(0, COLUMNS)
    if tile < tl.load(totals):
        record = tiles + 4 * tile
        expert, first, count = tl.load(record), tl.load(record + 1), tl.load(record + 2)
        fours = tl.arange(0, ROWS // 4)
        firsts = (tile - tl.load(record + 3)) * ROWS + fours // 4 * 16 + fours % 4 * 2
        parts = ()  # type: tuple
        for i in tl.static_range(4):
            within = firsts + (i // 2 * 8 + i % 2)
            rows, live = first + within, within < count
            if row_tokens is not None:
                shares = tl.load(products + rows, live, other=0.0) / tl.load(scales + expert)
                rows = tl.load(row_tokens + rows, live, other=0)
            places = source + rows.to(tl.int64)[:, None] * WIDTH + columns[None, :]
            values = tl.load(places, live[:, None] & (columns < WIDTH)[None, :], other=0.0)
            if row_tokens is not None:  # fp16 holds every such value that does not underflow in FP8
                values = (values.to(tl.float16) * shares.to(tl.float16)[:, None]).to(tl.float8e4nv)
            parts += (values.T,)
        whole = woven(parts)
        targets = result + (tile.to(tl.int64) * WIDTH + columns[:, None]) * ROWS + tl.arange(0, ROWS)[None, :]
        tl.store(targets, whole, (columns < WIDTH)[:, None])
