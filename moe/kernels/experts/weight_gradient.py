"""The products that sum over each expert's rows."""

import triton
import triton.language as tl
from torch import Tensor

from moe.kernels.experts.access import (
    banded,
    load_rows,
    load_weight,
    matrices_operand,
    rows_operand,
    store_matrix,
    strips,
)
from moe.kernels.experts.buffers import TILE_ROWS, Schedule, is_transposed
from moe.kernels.experts.tiling import PORTABLE_FP8, Tiling, multiprocessors
from moe.kernels.fp8.buffers import Scaled
from moe.kernels.fp8.transposing import transpose_rows, transpose_tokens
from moe.kernels.support import cdiv


def fill_weight_gradient(
    result: Tensor,
    tokens: Tensor | Scaled,
    rows: Tensor | Scaled,
    schedule: Schedule,
    tiling: Tiling,
    add: bool = False,
) -> None:
    """[E, M, N]: for each expert, the sum of the outer products of its `tokens` [T, M] with its `rows` [R, N].

    `result` may be transposed. With `add`, it is a running sum, and may be wider than the operands.
    """
    if isinstance(tokens, Scaled) or isinstance(rows, Scaled):
        assert isinstance(tokens, Scaled) and isinstance(rows, Scaled)
        _fill_from_casts(result, tokens, rows, schedule, tiling, add)
    elif tiling.copies:
        fill_from_rows(result, tokens.index_select(0, schedule.tokens), rows, schedule, tiling, add)
    else:  # the gathered operand costs more to load, so it always takes the tile's short side
        source = rows_operand(rows, tiling.depth, tiling.columns, tiling.tma)
        _launch(result, (tokens, source, schedule.tokens, None), schedule, tiling, add)


def fill_from_rows(
    result: Tensor, left: Tensor, right: Tensor, schedule: Schedule, tiling: Tiling, add: bool = False
) -> None:
    """The same of `left` [R, M] and `right` [R, N]."""
    operands = (
        rows_operand(left, tiling.depth, TILE_ROWS, tiling.tma),
        rows_operand(right, tiling.depth, tiling.columns, tiling.tma),
    )
    _launch(result, (*operands, None, None), schedule, tiling.without_gather(), add)


def _fill_from_casts(
    result: Tensor, tokens: Scaled, rows: Scaled, schedule: Schedule, tiling: Tiling, add: bool
) -> None:
    transposed, scales = transpose_tokens(tokens, rows.scales, schedule)
    if tiling.specialized and result.data_ptr() % 16 == 0:  # a running sum may lie anywhere in a larger buffer
        from moe.kernels.fp8.hopper.weight_gradient import fill_outer_products

        fill_outer_products(result.mT, rows.values, transposed, scales, schedule, add)
    else:
        operands = transposed, transpose_rows(rows.values, schedule), None, scales
        _launch(result, operands, schedule, PORTABLE_FP8.down_gradient.without_gather(), add)


def _launch(result: Tensor, operands: tuple, schedule: Schedule, tiling: Tiling, add: bool) -> None:
    num_experts, height, width = result.shape
    strip = tiling.strip * 2 // result.element_size()  # the same bytes of shared memory
    if transposed := is_transposed(result):
        target = matrices_operand(result.mT, strip, TILE_ROWS, tiling.tma)
    else:
        target = matrices_operand(result, TILE_ROWS, strip, tiling.tma)
    tiles = cdiv(height, TILE_ROWS) * cdiv(width, tiling.columns)
    busy, groups, size = _group(num_experts, tiles / multiprocessors(result.device)) if tiling.persistent else (0, 0, 1)
    _sum_outer_products[((num_experts - groups * (size - 1)) * tiles,)](
        target, *operands, schedule.runs, busy, groups, size,
        height, width, TILE_ROWS, tiling.columns, tiling.depth, strip, transposed, bool(tiling.persistent), add,
        num_warps=tiling.warps, num_stages=tiling.stages, maxnreg=tiling.registers,
    )  # fmt: skip


def _group(num_experts: int, waves: float) -> tuple[int, int, int]:
    """Of the experts from the busiest on: how many stand alone, and then how many groups of what size share programs.

    One expert's tiles fill the GPU `waves` times. The busiest stand alone because their loads differ most, and the
    last two waves so that all multiprocessors end together. Small groups have like loads, and six waves even them out.
    """
    size = max(min(4, num_experts // 16, int(num_experts * waves / 6)), 1)
    busy = num_experts // 8
    return busy, max(num_experts - busy - int(2 / waves), 0) // size, size


@triton.jit(do_not_specialize=["busy", "groups", "group_size"])
def _sum_outer_products(
    result: tl.tensor,
    lefts: tl.tensor,
    rights: tl.tensor,
    row_tokens: tl.tensor,
    scales: tl.tensor,
    runs: tl.tensor,
    busy: int,
    groups: int,
    group_size: int,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    STRIP: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PERSISTENT: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    """The operands are rows. But with `row_tokens` the left one is tokens, and with `scales` both are FP8 tiles.

    A program takes the same tile of each expert in its group. So all of an expert's tiles are computed at once, and
    its rows come from memory only once.
    """
    down, across = tl.cdiv(HEIGHT, ROWS), tl.cdiv(WIDTH, COLUMNS)
    group = tl.program_id(0) // (down * across)
    start = group + tl.minimum(tl.maximum(group - busy, 0), groups) * (group_size - 1)
    size = tl.where((busy <= group) & (group < busy + groups), group_size, 1)
    # Triton flattens two loops only if the inner one's length is fixed. The shorter experts end in zeros.
    longest = tl.load(runs + 4 * start + 2)
    if ADD:
        size = tl.where(longest > 0, size, 0)
    stages: tl.constexpr = None if PERSISTENT else 1  # a loop that runs once has nothing to pipeline
    for rank in tl.range(start, start + size, num_stages=stages, flatten=PERSISTENT):
        record = runs + 4 * rank
        expert, first, count = tl.load(record), tl.load(record + 1), tl.load(record + 2)
        first_tile = tl.load(record + 3)
        tile_row, tile_column = banded(tl.program_id(0) % (down * across), down, across)
        top, column = tile_row * ROWS, tile_column * COLUMNS
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(0, longest, DEPTH):
            if scales is not None:
                tl.static_assert(not PERSISTENT, "a shorter expert would read the next one's tiles")
                tile, within = first_tile + step // ROWS, tl.multiple_of(step % ROWS, DEPTH)
                left = load_weight(lefts, tile, top, within, HEIGHT, ROWS, ROWS, DEPTH, False, False)
                right = load_weight(rights, tile, column, within, WIDTH, ROWS, COLUMNS, DEPTH, False, False)
            else:
                left = _load_left(lefts, row_tokens, first + step, count - step, top, HEIGHT, DEPTH, ROWS)
                right = load_rows(rights, first + step, count - step, column, WIDTH, WIDTH, DEPTH, COLUMNS)
            total = tl.dot(left.T, right, total, input_precision="ieee")
        parts = strips(total if scales is None else total * tl.load(scales + expert), STRIP)
        for i in tl.static_range(len(parts)):
            if TRANSPOSED:
                store_matrix(result, expert, column + i * STRIP, top, WIDTH, HEIGHT, parts[i].T, ADD)
            else:
                store_matrix(result, expert, top, column + i * STRIP, HEIGHT, WIDTH, parts[i], ADD)


@triton.jit
def _load_left(
    source: tl.tensor,
    row_tokens: tl.tensor,
    first: int,
    count: int,
    column: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    if row_tokens is None:
        tile = load_rows(source, first, count, column, WIDTH, WIDTH, ROWS, COLUMNS)
    else:
        live = tl.arange(0, ROWS) < count
        ids = tl.load(row_tokens + first + tl.arange(0, ROWS), live, other=0).to(tl.int64)
        # Made anew for each step: hoisted, flattening hides that they are contiguous, and the load is not pipelined.
        features = column + tl.arange(0, COLUMNS)[None, :]
        tile = tl.load(source + features + ids[:, None] * WIDTH, live[:, None] & (features < WIDTH), other=0.0)
    return tile
