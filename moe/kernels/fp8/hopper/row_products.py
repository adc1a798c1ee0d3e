"""Each tile of rows by its expert's weight."""

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.tools.ragged_tma import to_ragged_indices

from moe.kernels.experts.access import locate, strips
from moe.kernels.experts.buffers import Schedule
from moe.kernels.experts.tiling import SPECIALIZED
from moe.kernels.fp8.buffers import Scaled
from moe.kernels.fp8.hopper.pipeline import (
    COLUMNS,
    DEPTH,
    HALF_ROWS,
    REGISTERS,
    ROWS,
    STAGES,
    SUMS,
    WARPS,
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

_STRIP = gl.constexpr(SPECIALIZED.strip)
_GATHERED = gl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [SPECIALIZED.warps, 1], [1, 0]))


def fill_projection(
    result: Tensor, source: Scaled, weight: Scaled, bias: Tensor | None, schedule: Schedule, gathers: bool
) -> None:
    """[R, out], from rows [R, in] or, if it `gathers`, from tokens [T, in]."""
    _, outputs, inputs = weight.shape
    values = source.values if gathers else rows_descriptor(source.values, ROWS.value, DEPTH.value)
    launch(
        _project_specialized, result, rows_descriptor(result, HALF_ROWS.value, _STRIP.value),
        values, source.scales, matrices_descriptor(weight.values, COLUMNS.value, DEPTH.value), weight.scales, bias,
        schedule.tokens if gathers else None, schedule.tiles, schedule.totals, outputs, inputs,
    )  # fmt: skip


@gluon.jit
def _project_specialized(
    result: tma.tensor_descriptor,
    source: gl.tensor,
    source_scales: gl.tensor,
    weight: tma.tensor_descriptor,
    weight_scales: gl.tensor,
    bias: gl.tensor,
    row_tokens: gl.tensor,
    tiles: gl.tensor,
    totals: gl.tensor,
    OUTPUTS: gl.constexpr,
    INPUTS: gl.constexpr,
) -> None:
    if row_tokens is None:
        lefts, full = buffers_for(source, STAGES), stage_barriers(1)
    else:  # the copy engine cannot gather, so every thread copies, and arrives
        lefts = gl.allocate_shared_memory(gl.float8e4nv, [STAGES, ROWS, DEPTH], gl.NVMMASharedLayout(128, 8))
        full = stage_barriers(1 + 32 * WARPS)
    ring = lefts, buffers_for(weight, STAGES), full, stage_barriers(2)
    jobs = gl.load(totals) * gl.cdiv(OUTPUTS, COLUMNS)
    ends = result, (buffers_for(result, 2), buffers_for(result, 2)), source_scales, weight_scales
    gl.warp_specialize(
        [
            (_load, (source, weight, ring, row_tokens, tiles, jobs, OUTPUTS, INPUTS)),
            (_multiply, (ends, bias, ring, row_tokens, tiles, jobs, OUTPUTS, INPUTS, gl.constexpr(0))),
            (_multiply, (ends, bias, ring, row_tokens, tiles, jobs, OUTPUTS, INPUTS, gl.constexpr(1))),
        ],
        [WARPS, WARPS],
        [REGISTERS, REGISTERS],
    )


@gluon.jit
def _load(
    source: gl.tensor,
    weight: tma.tensor_descriptor,
    ring: tl.tuple,
    row_tokens: gl.tensor,
    tiles: gl.tensor,
    jobs: int,
    OUTPUTS: gl.constexpr,
    INPUTS: gl.constexpr,
) -> None:
    lefts, rights, full, empty = ring
    turn = 0
    for job in range(gl.program_id(0), jobs, gl.num_programs(0)):
        expert, first, count, index = locate(job, tiles, (OUTPUTS + COLUMNS - 1) // COLUMNS, ROWS)
        if row_tokens is not None:
            rows = gl.arange(0, ROWS, gl.SliceLayout(1, _GATHERED))[:, None]
            starts = source + gl.load(row_tokens + first + rows, rows < count, other=0).to(gl.int64) * INPUTS
        for step in range(0, INPUTS, DEPTH):
            stage = wait_until_empty(empty, turn)
            filled = full.index(stage)
            mbarrier.expect(filled, (COLUMNS + ROWS if row_tokens is None else COLUMNS) * DEPTH)
            tma.async_copy_global_to_shared(weight, [expert, index * COLUMNS, step], filled, rights.index(stage))
            if row_tokens is None:
                base, end, row = to_ragged_indices(first, count, 0)
                tma.async_copy_global_to_shared(source, [base, end, row, step], filled, lefts.index(stage))
            else:
                steps = step + gl.arange(0, DEPTH, gl.SliceLayout(0, _GATHERED))[None, :]
                inside = (rows < count) & (steps < INPUTS)
                async_copy.async_copy_global_to_shared(lefts.index(stage), starts + steps, inside)
                async_copy.mbarrier_arrive(filled, increment_count=False)
            turn += 1


@gluon.jit
def _multiply(
    ends: tl.tuple,
    bias: gl.tensor,
    ring: tl.tuple,
    row_tokens: gl.tensor,
    tiles: gl.tensor,
    jobs: int,
    OUTPUTS: gl.constexpr,
    INPUTS: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    result, outboxes, source_scales, weight_scales = ends
    lefts, rights, full, empty = ring
    turn = 0
    for job in range(gl.program_id(0), jobs, gl.num_programs(0)):
        expert, first, count, index = locate(job, tiles, (OUTPUTS + COLUMNS - 1) // COLUMNS, ROWS)
        # The scales are loaded first, so that they arrive during the product.
        rows = first + gl.minimum(HALF * HALF_ROWS + gl.arange(0, HALF_ROWS, gl.SliceLayout(1, SUMS)), count - 1)
        if row_tokens is not None:
            rows = gl.load(row_tokens + rows)
        by_column = _by_column(weight_scales, expert, index, OUTPUTS)
        by_row = gl.load(source_scales + rows)

        total = gl.zeros([HALF_ROWS, COLUMNS], gl.float32, SUMS)
        for _ in range(0, INPUTS, DEPTH):
            stage = wait_until_full(full, turn)
            left = matrix(lefts.index(stage)).slice(HALF * HALF_ROWS, HALF_ROWS)
            total = warpgroup_mma(left, matrix(rights.index(stage)).permute((1, 0)), total, is_async=True)
            total = warpgroup_mma_wait(0, [total])  # the other half keeps the tensor cores busy
            mbarrier.arrive(empty.index(stage))
            turn += 1

        total = total * by_column * by_row[:, None]
        if bias is not None:
            total += _by_column(bias, expert, index, OUTPUTS)
        parts = strips(total.to(result.dtype), _STRIP)
        base, end, row = to_ragged_indices(first, count, HALF * HALF_ROWS)
        for i in gl.static_range(len(parts)):
            place = [base, end, row, index * COLUMNS + i * _STRIP]
            tma.async_copy_shared_to_global(result, place, staged(parts[i], outboxes, i, HALF))
    tma.store_wait(0)


@gluon.jit
def _by_column(vectors: gl.tensor, expert: int, index: int, OUTPUTS: gl.constexpr) -> gl.tensor:
    """A tile's part [1, COLUMNS] of biases or scales [E, out], in fp32."""
    columns = index * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, SUMS))
    exists = None if OUTPUTS % COLUMNS == 0 else columns < OUTPUTS
    return gl.load(vectors + expert * OUTPUTS + columns, exists).to(gl.float32)[None, :]
