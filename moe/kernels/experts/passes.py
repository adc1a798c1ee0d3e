"""The order of the kernels, forward and backward."""

from collections.abc import Iterator

import torch
from torch import Tensor

from moe.kernels.experts import reductions, row_products
from moe.kernels.experts.buffers import Casting, Form, GradientSums, Inputs, Schedule, dense, empty_gradient
from moe.kernels.experts.schedule import build_schedule
from moe.kernels.experts.tiling import Tilings, choose_tilings
from moe.kernels.experts.weight_gradient import fill_weight_gradient
from moe.kernels.fp8 import activating
from moe.kernels.fp8.buffers import Scaled
from moe.kernels.fp8.casts import cast_rows, cast_weight


def run_forward(
    output: Tensor,
    pre_activation: Tensor,
    schedule: Schedule,
    inputs: Inputs,
    expert_ids: Tensor,
    form: Form,
    casting: Casting,
) -> None:
    """Fills the first three arguments."""
    if len(pre_activation) == 0:
        fill_idle(output, schedule)
        return
    hidden, weights, gate_up, down, gate_up_bias, down_bias = all_dense(inputs)
    expert_ids, tilings = expert_ids.contiguous(), choose_tilings(gate_up, down, casting.fp8)

    build_schedule(expert_ids, len(gate_up), schedule)
    up = gate_up_bias, pre_activation, schedule, form, tilings.up
    inner: Tensor | Scaled
    if casting.fp8:
        inner = activating.project_up(cast_rows(hidden), cast_weight(gate_up, casting.gate_up_casts), *up)
    else:
        inner = row_products.project_up(hidden, gate_up, *up)
    rows = _project(inner, down, casting.down_casts, schedule, tilings, transposed=False)
    reductions.fill_combined(output, rows, schedule, weights, down_bias, expert_ids)
    reductions.clear_unused_rows(pre_activation, schedule)


def run_backward(
    grad: Tensor,
    pre_activation: Tensor,
    schedule: Schedule,
    inputs: Inputs,
    expert_ids: Tensor,
    form: Form,
    casting: Casting,
    wanted: list[str],
    sums: GradientSums = (None, None),
) -> dict[str, Tensor]:
    """The gradients of the `wanted` fields of `inputs`. Those of the two matrices are also added to any `sums`."""
    if len(pre_activation) == 0:
        return {name: empty_gradient(getattr(inputs, name)).zero_() for name in wanted}
    hidden, weights, gate_up, down, _, down_bias = all_dense(inputs)
    grad, tilings = grad.contiguous(), choose_tilings(gate_up, down, casting.fp8)
    grads: dict[str, Tensor] = {}

    def result(name: str) -> Tensor:
        # Allocated as late as possible, so that it can reuse the memory of the row buffers before it.
        grads[name] = empty_gradient(getattr(inputs, name))
        return grads[name]

    def targets(name: str, total: Tensor | None) -> Iterator[tuple[Tensor, bool]]:
        """Where a matrix's gradient goes, and whether it is added there."""
        if total is not None:
            yield total, True
        if name in wanted:
            yield result(name), False

    back = weights, pre_activation, schedule, form, tilings.back
    upstream: Tensor | Scaled = grad
    grad_rows: Tensor | Scaled  # of the pre-activation
    weighted: Tensor | Scaled
    uncast = None  # `grad_rows` before any cast, if the bias's gradient needs them
    if casting.fp8:
        upstream = cast_rows(grad)  # before the gather, and so once for all of a token's experts
        if "gate_up_bias" in wanted:
            uncast = torch.empty_like(pre_activation)
        grad_rows, weighted, terms = activating.back_through_activation(
            upstream, cast_weight(down, casting.down_casts, transposed=True), *back, uncast
        )
    else:
        grad_rows, weighted, terms = row_products.back_through_activation(grad, down.mT, *back)
        if "gate_up_bias" in wanted:
            uncast = grad_rows
    if "weights" in wanted:
        reductions.fill_routing_gradient(result("weights"), terms, grad, down_bias, expert_ids.contiguous(), schedule)
    if uncast is not None:
        reductions.fill_bias_gradient(result("gate_up_bias"), uncast, schedule)
    if "down_bias" in wanted:
        reductions.fill_bias_gradient(result("down_bias"), grad, schedule, weights)
    del uncast

    if "hidden" in wanted:
        rows = _project(grad_rows, gate_up, casting.gate_up_casts, schedule, tilings, transposed=True)
        reductions.fill_combined(result("hidden"), rows, schedule)
        del rows
    for target, add in targets("down", sums[1]):
        fill_weight_gradient(target, upstream, weighted, schedule, tilings.down_gradient, add)
    del weighted
    for target, add in targets("gate_up", sums[0]):
        tokens = cast_rows(hidden) if casting.fp8 else hidden
        fill_weight_gradient(target.mT, tokens, grad_rows, schedule, tilings.gate_up_gradient, add)
    return grads


def _project(
    rows: Tensor | Scaled, matrix: Tensor, casts: Tensor | None, schedule: Schedule, tilings: Tilings, transposed: bool
) -> Tensor:
    """By the matrix as it is, or by its cast if the rows are cast."""
    if isinstance(rows, Scaled):
        weight = cast_weight(matrix, casts, transposed)
        return row_products.project(rows, weight, schedule, tilings.plain)
    return row_products.project(rows, matrix.mT if transposed else matrix, schedule, tilings.projecting(rows))


def fill_idle(output: Tensor, schedule: Schedule) -> None:
    """The results where there is no row, and so no kernel to launch."""
    for tensor in (output, *schedule):
        tensor.fill_(-1 if tensor is schedule.rows else 0)


def all_dense(inputs: Inputs) -> Inputs:
    return Inputs._make(None if tensor is None else dense(tensor) for tensor in inputs)
