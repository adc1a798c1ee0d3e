"""The products that give one result per row: each tile of rows by its expert's weight.

Where an operand may be `Scaled`, both are or neither is.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from moe.kernels.experts.access import (
    halve,
    load_halves,
    load_rows,
    load_weight,
    locate,
    rows_operand,
    store_halves,
    store_rows,
    strips,
    weight_operand,
    weight_outputs,
)
from moe.kernels.experts.activation import activate
from moe.kernels.experts.buffers import TILE_ROWS, Form, Schedule, is_transposed
from moe.kernels.experts.tiling import Tiling, multiprocessors
from moe.kernels.fp8.buffers import Scaled, scales_of, values_of
from moe.kernels.support import cdiv


class LowRank(NamedTuple):
    """A second, narrow product, which is added to a tile before it leaves the registers. Both are contiguous."""

    rows: Tensor  # [R, rank]
    weight: Tensor  # [E, out, rank]


def project_up(
    hidden: Tensor,
    gate_up: Tensor,
    bias: Tensor | None,
    pre_activation: Tensor,
    schedule: Schedule,
    form: Form,
    tiling: Tiling,
    plus: LowRank | None = None,
) -> Tensor:
    """Fills `pre_activation` [R, 2I] from `hidden` [T, H], and returns its activation [R, I]."""
    inner = hidden.new_empty(len(pre_activation), gate_up.shape[1] // 2)
    arguments = hidden, schedule.tokens, bias, pre_activation, inner, *form
    _launch(_project_up, arguments, gate_up, schedule, tiling, plus, paired=not form.interleaved)
    return inner


def project(
    rows: Tensor | Scaled, weight: Tensor | Scaled, schedule: Schedule, tiling: Tiling, plus: LowRank | None = None
) -> Tensor:
    """[R, in] by [E, out, in] -> [R, out]"""
    result = rows.new_empty(rows.shape[0], weight.shape[1])
    _fill_projection(result, rows, weight, None, schedule, tiling, plus, gathers=False)
    return result


def project_tokens(
    tokens: Tensor | Scaled,
    weight: Tensor | Scaled,
    schedule: Schedule,
    tiling: Tiling,
    bias: Tensor | None = None,
    result: Tensor | None = None,
) -> Tensor:
    """[T, in] by [E, out, in] -> [R, out], in `result` if that is given."""
    if result is None:
        result = tokens.new_empty(len(schedule.tokens), weight.shape[1])
    _fill_projection(result, tokens, weight, bias, schedule, tiling, None, gathers=True)
    return result


def back_through_activation(
    grad: Tensor,
    down_transposed: Tensor,
    weights: Tensor,
    pre_activation: Tensor,
    schedule: Schedule,
    form: Form,
    tiling: Tiling,
    plus: LowRank | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """From the output's gradient [T, H]: the pre-activation's gradient [R, 2I], the activation times the routing
    weight [R, I], and terms [R, column tiles] that sum to the routing weight's gradient.
    """
    num_rows, width = len(pre_activation), down_transposed.shape[1]
    terms = weights.new_empty(num_rows, cdiv(width, tiling.columns))
    results = grad.new_empty(num_rows, 2 * width), grad.new_empty(num_rows, width), terms
    arguments = grad, schedule.tokens, schedule.slots, weights, pre_activation, *results, *form
    _launch(_back_through_activation, arguments, down_transposed, schedule, tiling, plus)
    return results


def _fill_projection(
    result: Tensor,
    source: Tensor | Scaled,
    weight: Tensor | Scaled,
    bias: Tensor | None,
    schedule: Schedule,
    tiling: Tiling,
    plus: LowRank | None,
    gathers: bool,
) -> None:
    if tiling.specialized:
        from moe.kernels.fp8.hopper.row_products import fill_projection

        assert isinstance(source, Scaled) and isinstance(weight, Scaled) and plus is None
        fill_projection(result, source, weight, bias, schedule, gathers)
        return
    values = rows_operand(values_of(source), TILE_ROWS, tiling.depth, tiling.tma and not gathers)
    target = rows_operand(result, TILE_ROWS, tiling.strip, tiling.tma)
    arguments = values, schedule.tokens if gathers else None, bias, scales_of(source), scales_of(weight), target
    _launch(_project, arguments, values_of(weight), schedule, tiling, plus)


def _launch(
    kernel: triton.JITFunction,
    arguments: tuple,
    weight: Tensor,
    schedule: Schedule,
    tiling: Tiling,
    plus: LowRank | None,
    paired: bool = False,
) -> None:
    _, outputs, inputs = weight.shape
    # Only the device knows how many tiles are in use. Programs that find none return at once.
    programs = len(schedule.tiles) * cdiv(outputs, tiling.columns)
    if tiling.persistent:
        programs = min(programs, tiling.persistent * multiprocessors(weight.device))
    kernel[(programs,)](
        *arguments, weight_operand(weight, tiling.columns, tiling.depth, paired, tiling.tma),
        schedule.tiles, schedule.totals, *(plus or (None, None)), plus and plus.rows.shape[1], outputs, inputs,
        TILE_ROWS, tiling.columns, tiling.depth, tiling.strip, is_transposed(weight), bool(tiling.persistent),
        num_warps=tiling.warps, num_stages=tiling.stages, maxnreg=tiling.registers,
    )  # fmt: skip


@triton.jit
def _product(
    source: tl.tensor,
    row_tokens: tl.tensor,
    first: int,
    count: int,
    weight: tl.tensor,
    expert: int,
    column: int,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PAIRED: tl.constexpr,
) -> tl.tensor:
    """One fp32 tile. `source` holds tokens, which are gathered on the way in, or rows if `row_tokens` is None."""
    if row_tokens is not None:
        live = tl.arange(0, ROWS) < count
        tokens = tl.load(row_tokens + first + tl.arange(0, ROWS), live, other=0)
        starts = source + tokens.to(tl.int64)[:, None] * INPUTS
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(0, INPUTS, DEPTH):
        if row_tokens is not None:
            steps = step + tl.arange(0, DEPTH)[None, :]
            left = tl.load(starts + steps, (steps < INPUTS) & live[:, None], other=0.0)
        else:
            left = load_rows(source, first, count, step, INPUTS, INPUTS, ROWS, DEPTH)
        right = load_weight(weight, expert, column, step, OUTPUTS, INPUTS, COLUMNS, DEPTH, TRANSPOSED, PAIRED)
        total = tl.dot(left, right, total, input_precision="ieee")
    return total


@triton.jit
def _by_column(
    vectors: tl.tensor, expert: int, column: int, OUTPUTS: tl.constexpr, COLUMNS: tl.constexpr, PAIRED: tl.constexpr
) -> tl.tensor:
    """A tile's part [1, COLUMNS] of biases or scales [E, out], in fp32."""
    columns, exists = weight_outputs(column, OUTPUTS, COLUMNS, PAIRED)
    return tl.load(vectors + expert * OUTPUTS + columns, exists, other=0.0).to(tl.float32)[None, :]


@triton.jit
def _add_low_rank(
    total: tl.tensor,
    rows: tl.tensor,
    first: int,
    count: int,
    weight: tl.tensor,
    expert: int,
    column: int,
    OUTPUTS: tl.constexpr,
    RANK: tl.constexpr,
    PAIRED: tl.constexpr,
) -> tl.tensor:
    """More steps along the summed axis of `_product`, as short as a tensor core takes them."""
    for step in range(0, RANK, 16):
        left = load_rows(rows, first, count, step, RANK, RANK, total.shape[0], 16)
        right = load_weight(weight, expert, column, step, OUTPUTS, RANK, total.shape[1], 16, False, PAIRED)
        total = tl.dot(left, right, total, input_precision="ieee")
    return total


@triton.jit
def _project_up(
    hidden: tl.tensor,
    row_tokens: tl.tensor,
    bias: tl.tensor,
    pre_activation: tl.tensor,
    inner: tl.tensor,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    weight: tl.tensor,
    tiles: tl.tensor,
    totals: tl.tensor,
    low_rows: tl.tensor,
    low_weight: tl.tensor,
    RANK: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    STRIP: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PERSISTENT: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = OUTPUTS // 2
    across = tl.cdiv(OUTPUTS, COLUMNS)
    stages: tl.constexpr = None if PERSISTENT else 1  # a loop that runs once has nothing to pipeline
    jobs = tl.load(totals) * across
    for job in tl.range(tl.program_id(0), jobs, tl.num_programs(0), num_stages=stages, flatten=PERSISTENT):
        expert, first, count, index = locate(job, tiles, across, ROWS)
        total = _product(
            hidden, row_tokens, first, count, weight, expert, index * COLUMNS,
            OUTPUTS, INPUTS, ROWS, COLUMNS, DEPTH, TRANSPOSED, not INTERLEAVED,
        )  # fmt: skip
        if RANK is not None:
            total = _add_low_rank(
                total, low_rows, first, count, low_weight, expert, index * COLUMNS, OUTPUTS, RANK, not INTERLEAVED
            )
        if bias is not None:
            total += _by_column(bias, expert, index * COLUMNS, OUTPUTS, COLUMNS, not INTERLEAVED)
        # Rounded before the activation, so that backward differentiates at the very point that forward used.
        rounded = total.to(inner.dtype.element_ty)
        if INTERLEAVED:
            gate, up = rounded.reshape(ROWS, COLUMNS // 2, 2).split()
        else:
            gate, up = halve(rounded)
        gate_strips, up_strips = strips(gate, STRIP), strips(up, STRIP)
        for i in tl.static_range(len(gate_strips)):
            column = index * (COLUMNS // 2) + i * STRIP
            store_halves(pre_activation, first, count, column, WIDTH, gate_strips[i], up_strips[i], INTERLEAVED)
            value, _, _ = activate(gate_strips[i].to(tl.float32), up_strips[i].to(tl.float32), ACTIVATION, LIMIT)
            store_rows(inner, first, count, column, WIDTH, WIDTH, value)


@triton.jit
def _project(
    source: tl.tensor,
    row_tokens: tl.tensor,
    bias: tl.tensor,
    source_scales: tl.tensor,
    weight_scales: tl.tensor,
    result: tl.tensor,
    weight: tl.tensor,
    tiles: tl.tensor,
    totals: tl.tensor,
    low_rows: tl.tensor,
    low_weight: tl.tensor,
    RANK: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    STRIP: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PERSISTENT: tl.constexpr,
) -> None:
    across = tl.cdiv(OUTPUTS, COLUMNS)
    stages: tl.constexpr = None if PERSISTENT else 1  # a loop that runs once has nothing to pipeline
    jobs = tl.load(totals) * across
    for job in tl.range(tl.program_id(0), jobs, tl.num_programs(0), num_stages=stages, flatten=PERSISTENT):
        expert, first, count, index = locate(job, tiles, across, ROWS)
        total = _product(
            source, row_tokens, first, count, weight, expert, index * COLUMNS,
            OUTPUTS, INPUTS, ROWS, COLUMNS, DEPTH, TRANSPOSED, False,
        )  # fmt: skip
        if source_scales is not None:
            rows, live = first + tl.arange(0, ROWS), tl.arange(0, ROWS) < count
            if row_tokens is not None:
                rows = tl.load(row_tokens + rows, live, other=0)
            by_column = _by_column(weight_scales, expert, index * COLUMNS, OUTPUTS, COLUMNS, False)
            total = total * by_column * tl.load(source_scales + rows, live, other=0.0)[:, None]
        if bias is not None:
            total += _by_column(bias, expert, index * COLUMNS, OUTPUTS, COLUMNS, False)
        if RANK is not None:
            total = _add_low_rank(
                total, low_rows, first, count, low_weight, expert, index * COLUMNS, OUTPUTS, RANK, False
            )
        parts = strips(total, STRIP)
        for i in tl.static_range(len(parts)):
            store_rows(result, first, count, index * COLUMNS + i * STRIP, OUTPUTS, OUTPUTS, parts[i])


@triton.jit(do_not_specialize_on_alignment=["weights"])
def _back_through_activation(
    grad: tl.tensor,
    row_tokens: tl.tensor,
    row_slots: tl.tensor,
    weights: tl.tensor,
    pre_activation: tl.tensor,
    grad_pre_activation: tl.tensor,
    weighted: tl.tensor,
    terms: tl.tensor,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    weight: tl.tensor,
    tiles: tl.tensor,
    totals: tl.tensor,
    low_rows: tl.tensor,
    low_weight: tl.tensor,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    STRIP: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PERSISTENT: tl.constexpr,
) -> None:
    tl.static_assert(not PERSISTENT, "a loop over tiles would spill registers")
    across = tl.cdiv(WIDTH, COLUMNS)
    dtype: tl.constexpr = weighted.dtype.element_ty
    if tl.program_id(0) < tl.load(totals) * across:
        expert, first, count, index = locate(tl.program_id(0), tiles, across, ROWS)
        rows, live = first + tl.arange(0, ROWS), tl.arange(0, ROWS) < count
        scale = tl.load(weights + tl.load(row_slots + rows, live, other=0))[:, None]
        total = _product(
            grad, row_tokens, first, count, weight, expert, index * COLUMNS,
            WIDTH, INPUTS, ROWS, COLUMNS, DEPTH, TRANSPOSED, False,
        )  # fmt: skip
        if RANK is not None:
            total = _add_low_rank(
                total, low_rows, first, count, low_weight, expert, index * COLUMNS, WIDTH, RANK, False
            )
        # The routing weight's gradient is <grad, activation @ down>, which equals <grad @ down, activation>: the
        # experts' outputs need not be kept.
        term = tl.zeros((ROWS,), tl.float32)
        parts = strips(total.to(dtype), STRIP)
        for i in tl.static_range(len(parts)):
            column = index * COLUMNS + i * STRIP
            gate, up = load_halves(pre_activation, first, count, column, WIDTH, ROWS, STRIP, INTERLEAVED)
            value, by_gate, by_up = activate(gate.to(tl.float32), up.to(tl.float32), ACTIVATION, LIMIT)
            term += tl.sum(parts[i] * value, 1)
            store_rows(weighted, first, count, column, WIDTH, WIDTH, value * scale)
            scaled = parts[i] * scale
            grad_gate, grad_up = (scaled * by_gate).to(dtype), (scaled * by_up).to(dtype)
            store_halves(grad_pre_activation, first, count, column, WIDTH, grad_gate, grad_up, INTERLEAVED)
        tl.store(terms + rows.to(tl.int64) * across + index, term, live)
