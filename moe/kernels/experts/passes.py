"""The order of the kernels, forward and backward."""

from torch import Tensor

from moe.kernels.experts import reductions, row_products
from moe.kernels.experts.buffers import Form, GradientSums, Inputs, Schedule, dense, empty_gradient
from moe.kernels.experts.schedule import build_schedule
from moe.kernels.experts.tiling import choose_tilings
from moe.kernels.experts.weight_gradient import fill_weight_gradient


def run_forward(
    output: Tensor, pre_activation: Tensor, schedule: Schedule, inputs: Inputs, expert_ids: Tensor, form: Form
) -> None:
    """Fills the first three arguments."""
    if len(pre_activation) == 0:
        fill_idle(output, schedule)
        return
    hidden, weights, gate_up, down, gate_up_bias, down_bias = all_dense(inputs)
    expert_ids, tilings = expert_ids.contiguous(), choose_tilings(gate_up, down)

    build_schedule(expert_ids, len(gate_up), schedule)
    inner = row_products.project_up(hidden, gate_up, gate_up_bias, pre_activation, schedule, form, tilings.up)
    rows = row_products.project(inner, down, schedule, tilings.plain)
    reductions.fill_combined(output, rows, schedule, weights, down_bias, expert_ids)
    reductions.clear_unused_rows(pre_activation, schedule)


def run_backward(
    grad: Tensor,
    pre_activation: Tensor,
    schedule: Schedule,
    inputs: Inputs,
    expert_ids: Tensor,
    form: Form,
    wanted: list[str],
    sums: GradientSums = (None, None),
) -> dict[str, Tensor]:
    """The gradients of the `wanted` fields of `inputs`. Those of the two matrices are also added to any `sums`."""
    if len(pre_activation) == 0:
        return {name: empty_gradient(getattr(inputs, name)).zero_() for name in wanted}
    hidden, weights, gate_up, down, _, down_bias = all_dense(inputs)
    grad, tilings = grad.contiguous(), choose_tilings(gate_up, down)
    grads: dict[str, Tensor] = {}

    def result(name: str) -> Tensor:
        # Allocated as late as possible, so that it can reuse the memory of the row buffers before it.
        grads[name] = empty_gradient(getattr(inputs, name))
        return grads[name]

    grad_pre_activation, weighted, terms = row_products.back_through_activation(
        grad, down, weights, pre_activation, schedule, form, tilings.back
    )
    if "hidden" in wanted:
        rows = row_products.project(grad_pre_activation, gate_up.mT, schedule, tilings.plain)
        reductions.fill_combined(result("hidden"), rows, schedule)
        del rows
    gate_up_sum, down_sum = sums
    if down_sum is not None:
        fill_weight_gradient(down_sum, grad, weighted, schedule, tilings.down_gradient, add=True)
    if "down" in wanted:
        fill_weight_gradient(result("down"), grad, weighted, schedule, tilings.down_gradient)
    del weighted
    if gate_up_sum is not None:
        fill_weight_gradient(gate_up_sum.mT, hidden, grad_pre_activation, schedule, tilings.gate_up_gradient, add=True)
    if "gate_up" in wanted:
        fill_weight_gradient(result("gate_up").mT, hidden, grad_pre_activation, schedule, tilings.gate_up_gradient)
    if "weights" in wanted:
        reductions.fill_routing_gradient(result("weights"), terms, grad, down_bias, expert_ids.contiguous(), schedule)
    if "gate_up_bias" in wanted:
        reductions.fill_bias_gradient(result("gate_up_bias"), grad_pre_activation, schedule)
    if "down_bias" in wanted:
        reductions.fill_bias_gradient(result("down_bias"), grad, schedule, weights)
    return grads


def fill_idle(output: Tensor, schedule: Schedule) -> None:
    """The results where there is no row, and so no kernel to launch."""
    for tensor in (output, *schedule):
        tensor.fill_(-1 if tensor is schedule.rows else 0)


def all_dense(inputs: Inputs) -> Inputs:
    return Inputs._make(None if tensor is None else dense(tensor) for tensor in inputs)
