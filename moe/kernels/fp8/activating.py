"""The experts' activation in FP8. Each function does what its namesake in `row_products` does, and casts its results.

A row's scale depends on all of it, so no product's tile can cast. The activation is therefore computed in the pass that
does, which holds whole rows. Only the rows in use are read or written.
"""

import triton
import triton.language as tl
from torch import Tensor

from moe.kernels.experts.access import load_halves, load_rows, store_halves, store_rows
from moe.kernels.experts.activation import activate
from moe.kernels.experts.buffers import Form, Schedule
from moe.kernels.experts.row_products import project_tokens
from moe.kernels.experts.tiling import Tiling
from moe.kernels.fp8.buffers import Scaled
from moe.kernels.fp8.casts import magnitudes, scales_for
from moe.kernels.support import cdiv


def project_up(
    hidden: Scaled,
    gate_up: Scaled,
    bias: Tensor | None,
    pre_activation: Tensor,
    schedule: Schedule,
    form: Form,
    tiling: Tiling,
) -> Scaled:
    project_tokens(hidden, gate_up, schedule, tiling, bias, result=pre_activation)
    inner = Scaled.empty_like(pre_activation.chunk(2, 1)[0])
    _launch(_cast_activation, (inner.values, inner.scales), pre_activation, schedule, form)
    return inner


def back_through_activation(
    grad: Scaled,
    down_transposed: Scaled,
    weights: Tensor,
    pre_activation: Tensor,
    schedule: Schedule,
    form: Form,
    tiling: Tiling,
    uncast: Tensor | None,
) -> tuple[Scaled, Scaled, Tensor]:
    """The pre-activation's gradient is also written to `uncast` [R, 2I], if that is given."""
    grad_inner = project_tokens(grad, down_transposed, schedule, tiling)
    grads, weighted = Scaled.empty_like(pre_activation), Scaled.empty_like(grad_inner)
    terms = weights.new_empty(len(pre_activation), 1)
    results = grads.values, grads.scales, uncast, weighted.values, weighted.scales, terms
    _launch(_cast_derivatives, (*results, grad_inner, weights, schedule.slots), pre_activation, schedule, form)
    return grads, weighted, terms


def _launch(
    kernel: triton.JITFunction, arguments: tuple, pre_activation: Tensor, schedule: Schedule, form: Form
) -> None:
    width = pre_activation.shape[1] // 2
    columns = 1 << (width - 1).bit_length()
    rows = max(1024 // columns, 1)
    kernel[(cdiv(len(pre_activation), rows),)](
        *arguments, pre_activation, schedule.totals, *form, width, rows, columns,
        num_warps=min(rows * columns // 512, 32), num_stages=1,
    )  # fmt: skip


@triton.jit
def _cast_activation(
    values: tl.tensor,
    scales: tl.tensor,
    pre_activation: tl.tensor,
    totals: tl.tensor,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    first = tl.program_id(0) * ROWS
    count = tl.load(totals + 1) - first
    gate, up = load_halves(pre_activation, first, count, 0, WIDTH, ROWS, COLUMNS, INTERLEAVED)
    value, _, _ = activate(gate.to(tl.float32), up.to(tl.float32), ACTIVATION, LIMIT)
    _store_cast(values, scales, first, count, WIDTH, value)


@triton.jit(do_not_specialize_on_alignment=["weights"])
def _cast_derivatives(
    grad_values: tl.tensor,
    grad_scales: tl.tensor,
    uncast: tl.tensor,
    weighted_values: tl.tensor,
    weighted_scales: tl.tensor,
    terms: tl.tensor,
    grad_inner: tl.tensor,
    weights: tl.tensor,
    row_slots: tl.tensor,
    pre_activation: tl.tensor,
    totals: tl.tensor,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    first = tl.program_id(0) * ROWS
    count = tl.load(totals + 1) - first
    rows, live = first + tl.arange(0, ROWS), tl.arange(0, ROWS) < count
    weight = tl.load(weights + tl.load(row_slots + rows, live, other=0))[:, None]
    grad = load_rows(grad_inner, first, count, 0, WIDTH, WIDTH, ROWS, COLUMNS).to(tl.float32)
    gate, up = load_halves(pre_activation, first, count, 0, WIDTH, ROWS, COLUMNS, INTERLEAVED)
    value, by_gate, by_up = activate(gate.to(tl.float32), up.to(tl.float32), ACTIVATION, LIMIT)
    tl.store(terms + rows, tl.sum(grad * value, 1), live)
    _store_cast(weighted_values, weighted_scales, first, count, WIDTH, value * weight)

    grad_gate, grad_up = _as_bf16(grad * weight * by_gate), _as_bf16(grad * weight * by_up)
    if uncast is not None:
        store_halves(uncast, first, count, 0, WIDTH, grad_gate, grad_up, INTERLEAVED)
    scale, inverse = scales_for(tl.max(tl.maximum(magnitudes(grad_gate), magnitudes(grad_up)), 1))
    cast_gate = (grad_gate * inverse[:, None]).to(tl.float8e4nv)
    cast_up = (grad_up * inverse[:, None]).to(tl.float8e4nv)
    store_halves(grad_values, first, count, 0, WIDTH, cast_gate, cast_up, INTERLEAVED)
    tl.store(grad_scales + rows, scale, live)


@triton.jit
def _as_bf16(tile: tl.tensor) -> tl.tensor:
    """In fp32. A cast is defined on the bf16 value, as it is for every other operand."""
    return tile.to(tl.bfloat16).to(tl.float32)


@triton.jit
def _store_cast(values: tl.tensor, scales: tl.tensor, first: int, count: int, width: int, tile: tl.tensor) -> None:
    tile, rows = _as_bf16(tile), tl.arange(0, tile.shape[0])
    scale, inverse = scales_for(tl.max(magnitudes(tile), 1))
    store_rows(values, first, count, 0, width, width, (tile * inverse[:, None]).to(tl.float8e4nv))
    tl.store(scales + first + rows, scale, rows < count)
