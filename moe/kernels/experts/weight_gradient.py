"""The products that sum over each expert's rows."""

import triton
import triton.language as tl
from torch import Tensor

from moe.kernels.experts.access import banded, load_rows, matrices_operand, rows_operand, store_matrix, strips
from moe.kernels.experts.buffers import TILE_ROWS, Schedule, is_transposed
from moe.kernels.experts.tiling import Tiling, multiprocessors
from moe.kernels.support import cdiv


def fill_weight_gradient(
    result: Tensor, tokens: Tensor, rows: Tensor, schedule: Schedule, tiling: Tiling, add: bool = False
) -> None:
    """[E, M, N]: for each expert, the sum of the outer products of its `tokens` [T, M] with its `rows` [R, N].

    The gathered operand costs more to load, so it always takes the tile's short side. `result` may be transposed.
    With `add`, it is a running sum, and may be wider than the operands.
    """
    num_experts, height, width = result.shape
    strip = tiling.strip * tokens.element_size() // result.element_size()  # the same bytes of shared memory
    if transposed := is_transposed(result):
        target = matrices_operand(result.mT, strip, TILE_ROWS, tiling.tma)
    else:
        target = matrices_operand(result, TILE_ROWS, strip, tiling.tma)
    programs = cdiv(height, TILE_ROWS) * cdiv(width, tiling.columns)  # per expert
    if tiling.persistent:
        # Up to four tiles each, while six waves of programs remain to even out the experts' loads.
        share = programs * num_experts // (6 * multiprocessors(result.device))
        programs = cdiv(programs, min(max(share, 1), 4))
    _sum_outer_products[(programs, num_experts)](
        target, tokens, rows_operand(rows, tiling.depth, tiling.columns, tiling.tma), schedule.tokens, schedule.runs,
        height, width, TILE_ROWS, tiling.columns, tiling.depth, strip, transposed, tiling.persistent, add,
        num_warps=tiling.warps, num_stages=tiling.stages, maxnreg=tiling.registers,
    )  # fmt: skip


@triton.jit
def _sum_outer_products(
    result: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    row_tokens: tl.tensor,
    runs: tl.tensor,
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
    record = runs + 3 * tl.program_id(1)
    expert, first, count = tl.load(record), tl.load(record + 1), tl.load(record + 2)
    down, across = tl.cdiv(HEIGHT, ROWS), tl.cdiv(WIDTH, COLUMNS)
    # A program stays with one expert, because Triton flattens two loops only if the inner one's length is fixed.
    stages: tl.constexpr = None if PERSISTENT else 1  # a loop that runs once has nothing to pipeline
    for job in tl.range(tl.program_id(0), down * across, tl.num_programs(0), num_stages=stages, flatten=PERSISTENT):
        tile_row, tile_column = banded(job, down, across)
        top, column = tile_row * ROWS, tile_column * COLUMNS
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(0, count, DEPTH):
            live = tl.arange(0, DEPTH) < count - step
            ids = tl.load(row_tokens + first + step + tl.arange(0, DEPTH), live, other=0).to(tl.int64)
            # Inside this loop: hoisted, flattening hides that they are contiguous, and the load is not pipelined.
            features = top + tl.arange(0, ROWS)[None, :]
            left = tl.load(tokens + features + ids[:, None] * HEIGHT, live[:, None] & (features < HEIGHT), other=0.0)
            right = load_rows(rows, first + step, count - step, column, WIDTH, WIDTH, DEPTH, COLUMNS)
            total = tl.dot(left.T, right, total, input_precision="ieee")
        parts = strips(total, STRIP)
        for i in tl.static_range(len(parts)):
            if TRANSPOSED:
                store_matrix(result, expert, column + i * STRIP, top, WIDTH, HEIGHT, parts[i].T, ADD)
            else:
                store_matrix(result, expert, top, column + i * STRIP, HEIGHT, WIDTH, parts[i], ADD)
