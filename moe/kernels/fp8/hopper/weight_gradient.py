"""The product that sums over each expert's rows. A pass transposes its tokens, and it transposes the rows itself."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait
from triton.tools.ragged_tma import to_ragged_indices

from moe.kernels.experts.access import banded, strips
from moe.kernels.experts.buffers import Schedule, is_transposed
from moe.kernels.experts.tiling import SPECIALIZED
from moe.kernels.fp8.hopper.internals import add_shared_to_global
from moe.kernels.fp8.hopper.pipeline import (
    COLUMNS,
    DEPTH,
    HALF_ROWS,
    REGISTERS,
    ROWS,
    STAGES,
    SUMS,
    WARPS,
    Shared,
    buffers_for,
    launch,
    matrices_descriptor,
    matrix,
    rows_descriptor,
    stage_barriers,
    staged,
    wait_until_empty,
    wait_until_full,
)

_FROM_THE_END = gl.constexpr(12)  # programs; see `_draw`
_VECTOR = gl.constexpr(gl.BlockedLayout([1], [32], [SPECIALIZED.warps], [0]))
# Half a stage, [DEPTH rows, pairs of columns], as a transposing `ldmatrix` deals it out.
_PAIRS = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[1, 0], [8, 0], [16, 0], [32, 0], [64, 0]],
        lane_bases=[[2, 0], [4, 0], [0, 1], [0, 2], [0, 4]],
        warp_bases=[[0, 8], [0, 16]],
        block_bases=[],
        shape=[DEPTH.value, HALF_ROWS.value // 2],
    )
)


def fill_outer_products(
    result: Tensor, rows: Tensor, tokens: Tensor, scales: Tensor, schedule: Schedule, add: bool
) -> None:
    """[E, M, N], which may be transposed, from `rows` [R, M] and the results of `transpose_tokens`."""
    strip = SPECIALIZED.strip * 2 // result.element_size()  # the same bytes of shared memory
    if transposed := is_transposed(result):
        target = matrices_descriptor(result.mT, strip, HALF_ROWS.value)
    else:
        target = matrices_descriptor(result, HALF_ROWS.value, strip)
    launch(
        _sum_outer_products_specialized, result, target,
        rows_descriptor(rows.view(torch.int16), DEPTH.value, ROWS.value // 2),
        matrices_descriptor(tokens, COLUMNS.value, DEPTH.value),
        scales, schedule.runs, result.new_zeros(1, dtype=torch.int64),
        len(result), triton.next_power_of_2(len(result)), *result.shape[1:], strip, transposed, add,
    )  # fmt: skip


@gluon.jit(do_not_specialize=["num_experts"])
def _sum_outer_products_specialized(
    result: tma.tensor_descriptor,
    rows: tma.tensor_descriptor,
    tokens: tma.tensor_descriptor,
    scales: gl.tensor,
    runs: gl.tensor,
    drawn: gl.tensor,
    num_experts: int,
    EXPERTS: gl.constexpr,
    HEIGHT: gl.constexpr,
    WIDTH: gl.constexpr,
    STRIP: gl.constexpr,
    TRANSPOSED: gl.constexpr,
    ADD: gl.constexpr,
) -> None:
    """Jobs differ in length, so the group that loads draws them as it goes, and posts each beside its stages."""
    if ADD:  # idle experts come last, and add nothing
        ranks = gl.arange(0, EXPERTS, _VECTOR)
        num_experts = gl.sum((gl.load(runs + 4 * ranks + 2, ranks < num_experts, other=0) > 0).to(gl.int32), 0)
    queue = drawn, num_experts * gl.cdiv(HEIGHT, ROWS) * gl.cdiv(WIDTH, COLUMNS)
    posts = gl.allocate_shared_memory(gl.int32, [STAGES, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    ring = buffers_for(rows, STAGES), buffers_for(tokens, STAGES), posts, stage_barriers(1), stage_barriers(2)
    ends = result, (buffers_for(result, 2), buffers_for(result, 2)), scales
    gl.warp_specialize(
        [
            (_load, (rows, tokens, queue, ring, runs, HEIGHT, WIDTH)),
            (_multiply, (ends, ring, runs, HEIGHT, WIDTH, STRIP, TRANSPOSED, ADD, gl.constexpr(0))),
            (_multiply, (ends, ring, runs, HEIGHT, WIDTH, STRIP, TRANSPOSED, ADD, gl.constexpr(1))),
        ],
        [WARPS, WARPS],
        [REGISTERS, REGISTERS],
    )


@gluon.jit
def _draw(queue: tl.tuple) -> int:
    """The next job, or -1.

    The busiest experts come first. Their jobs wait for the tensor cores, and those of the last for the memory that
    takes their results. So a few programs draw from the end, and both kinds run at once. One word counts both ends.
    """
    drawn, jobs = queue
    from_the_end = gl.program_id(0) < _FROM_THE_END
    counts = gl.atomic_add(drawn, gl.where(from_the_end, 1 << 32, 1).to(gl.int64), sem="relaxed")
    front, back = counts.to(gl.int32), (counts >> 32).to(gl.int32)
    return gl.where(front + back < jobs, gl.where(from_the_end, jobs - 1 - back, front), -1)


@gluon.jit
def _locate(job: int, runs: gl.tensor, HEIGHT: gl.constexpr, WIDTH: gl.constexpr) -> tuple:
    """A job's expert's record in `runs`, and its tile's corner."""
    down: gl.constexpr = (HEIGHT + ROWS - 1) // ROWS
    across: gl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    tile_row, tile_column = banded(job % (down * across), down, across)
    return runs + 4 * (job // (down * across)), tile_row * ROWS, tile_column * COLUMNS


@gluon.jit
def _post(posts: Shared, empty: Shared, turn: int, job: int) -> int:
    stage = wait_until_empty(empty, turn)
    posts.index(stage).store(gl.full([1], job, gl.int32, _VECTOR))
    return stage


@gluon.jit
def _posted(posts: Shared, full: Shared, turn: int) -> int:
    return gl.max(posts.index(wait_until_full(full, turn)).load(_VECTOR), 0)


@gluon.jit
def _load(
    rows: tma.tensor_descriptor,
    tokens: tma.tensor_descriptor,
    queue: tl.tuple,
    ring: tl.tuple,
    runs: gl.tensor,
    HEIGHT: gl.constexpr,
    WIDTH: gl.constexpr,
) -> None:
    lefts, rights, posts, full, empty = ring
    turn, job = 0, _draw(queue)
    while job >= 0:
        record, top, column = _locate(job, runs, HEIGHT, WIDTH)
        first, count, first_tile = gl.load(record + 1), gl.load(record + 2), gl.load(record + 3)
        first_tile = gl.where(count > 0, first_tile, -1)  # an idle expert takes one step, of zeros from out of bounds
        for step in range(0, gl.maximum(count, 1), DEPTH):
            stage = _post(posts, empty, turn, job)
            filled = full.index(stage)
            mbarrier.expect(filled, (ROWS + COLUMNS) * DEPTH)
            base, end, row = to_ragged_indices(first, count, step)
            tma.async_copy_global_to_shared(rows, [base, end, row, top // 2], filled, lefts.index(stage))
            tma.async_copy_global_to_shared(
                tokens, [first_tile + step // DEPTH, column, 0], filled, rights.index(stage)
            )
            turn += 1
        job = _draw(queue)
    mbarrier.arrive(full.index(_post(posts, empty, turn, job)))


@gluon.jit
def _multiply(
    ends: tl.tuple,
    ring: tl.tuple,
    runs: gl.tensor,
    HEIGHT: gl.constexpr,
    WIDTH: gl.constexpr,
    STRIP: gl.constexpr,
    TRANSPOSED: gl.constexpr,
    ADD: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    result, outboxes, scales = ends
    lefts, rights, posts, full, empty = ring
    turn, job = 0, _posted(posts, full, 0)
    while job >= 0:
        record, top, column = _locate(job, runs, HEIGHT, WIDTH)
        expert, count = gl.load(record), gl.load(record + 2)
        scale = gl.load(scales + expert)
        total = gl.zeros([HALF_ROWS, COLUMNS], gl.float32, SUMS)
        for _ in range(0, gl.maximum(count, 1), DEPTH):
            stage = wait_until_full(full, turn)
            left = _transposed(matrix(lefts.index(stage)).slice(HALF * HALF_ROWS // 2, HALF_ROWS // 2, 1))
            total = warpgroup_mma(left, matrix(rights.index(stage)).permute((1, 0)), total, is_async=True)
            total = warpgroup_mma_wait(0, [total])
            mbarrier.arrive(empty.index(stage))
            turn += 1

        # The rows return from the order that `_transposed` gave them, which only renames registers.
        tile = (total * scale).to(result.dtype).reshape(WARPS, 2, 8, COLUMNS).permute(0, 2, 1, 3)
        parts = strips(tile.reshape(HALF_ROWS, COLUMNS), STRIP)
        for i in gl.static_range(len(parts)):
            row, start = top + HALF * HALF_ROWS, column + i * STRIP
            place = [expert, start, row] if TRANSPOSED else [expert, row, start]
            outbox = staged(parts[i].permute(1, 0) if TRANSPOSED else parts[i], outboxes, i, HALF)
            if ADD:  # nothing else touches this tile, so the sum is repeatable
                add_shared_to_global(result, place, outbox)
            else:
                tma.async_copy_shared_to_global(result, place, outbox)
        job = _posted(posts, full, turn)
    tma.store_wait(0)


@gluon.jit
def _transposed(pairs: Shared) -> gl.tensor:
    """[DEPTH, HALF_ROWS] bytes as the tensor cores' left operand [HALF_ROWS, DEPTH], in registers.

    Shared memory transposes only pairs of bytes. Parting those within each thread leaves every 16 of both axes in
    another order: the summed one as `transpose_tokens` has it, and the other with its even places first.
    """
    even, odd = gl.inline_asm_elementwise(
        "prmt.b32 $0, $2, $3, 0x6420; prmt.b32 $1, $2, $3, 0x7531;", "=r,=r,r,r", [pairs.load(_PAIRS)],
        (gl.int8, gl.int8), is_pure=True, pack=4,
    )  # fmt: skip
    tile = gl.join(even, odd).reshape(DEPTH // 16, 2, 4, 2, WARPS, 8, 2).permute(4, 6, 5, 0, 2, 1, 3)
    operand = gl.convert_layout(tile.reshape(HALF_ROWS, DEPTH), gl.DotOperandLayout(0, SUMS, 4), assert_trivial=True)
    return operand.to(gl.float8e4nv, bitcast=True)
