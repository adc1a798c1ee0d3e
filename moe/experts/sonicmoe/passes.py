"""The order of the kernels, forward and backward: SonicMoE's products, between our own sort and sums.

SonicMoE's sort and sums compile again as the number of rows changes, and only some builds know a sentinel.
"""

import torch
from torch import Tensor

from moe.experts.sonicmoe.loading import load_sonic
from moe.experts.sonicmoe.products import Products
from moe.kernels.experts import reductions
from moe.kernels.experts.buffers import GradientSums, Inputs, Schedule
from moe.kernels.experts.schedule import build_schedule


def run_forward(
    output: Tensor,
    pre_activation: Tensor,
    offsets: Tensor,
    schedule: Schedule,
    inputs: Inputs,
    expert_ids: Tensor,
    activation: str,
    interleaved: bool,
) -> None:
    """Fills the first four arguments. All tensors are contiguous."""
    if len(pre_activation) == 0:
        for tensor in (output, offsets, *schedule):
            tensor.fill_(-1 if tensor is schedule.rows else 0)
        return
    hidden, weights, gate_up, down, gate_up_bias, down_bias = inputs
    build_schedule(expert_ids, len(gate_up), schedule)
    torch.cat([schedule.runs[:, 1].sort().values, schedule.totals[1:]], out=offsets)  # the first rows, and the end

    products = Products(load_sonic().quack, offsets, schedule.tokens, activation, interleaved)
    rows = products.down(products.up(hidden, gate_up, gate_up_bias, pre_activation), down)
    reductions.fill_combined(output, rows, schedule, weights, down_bias, expert_ids)
    reductions.clear_unused_rows(pre_activation, schedule)


def run_backward(
    grad: Tensor,
    pre_activation: Tensor,
    offsets: Tensor,
    schedule: Schedule,
    inputs: Inputs,
    expert_ids: Tensor,
    activation: str,
    interleaved: bool,
    wanted: list[str],
    sums: GradientSums,
) -> dict[str, Tensor]:
    """The gradients of the `wanted` fields of `inputs`. Those of the two matrices are also added to any `sums`."""
    if len(pre_activation) == 0:
        return {name: torch.zeros_like(getattr(inputs, name)) for name in wanted}
    hidden, weights, gate_up, down, _, down_bias = inputs
    gate_up_sum, down_sum = sums
    products = Products(load_sonic().quack, offsets, schedule.tokens, activation, interleaved)
    grads: dict[str, Tensor] = {}

    def result(name: str) -> Tensor:
        # Allocated as late as possible, so that it can reuse the memory of the row buffers before it.
        grads[name] = torch.empty_like(getattr(inputs, name))
        return grads[name]

    row_weights = weights.flatten().index_select(0, schedule.slots)
    grad_pre_activation, weighted, grad_row_weights = products.back(grad, down, pre_activation, row_weights)
    if down_sum is not None:
        products.down_gradient(down_sum, grad, weighted, add=True)
    if "down" in wanted:
        products.down_gradient(result("down"), grad, weighted, add=False)
    del weighted
    if "hidden" in wanted:
        reductions.fill_combined(result("hidden"), products.hidden_gradient(grad_pre_activation, gate_up), schedule)
    if gate_up_sum is not None:
        products.gate_up_gradient(gate_up_sum, hidden, grad_pre_activation, add=True)
    if "gate_up" in wanted:
        products.gate_up_gradient(result("gate_up"), hidden, grad_pre_activation, add=False)
    if "weights" in wanted:
        terms = grad_row_weights[:, None]
        reductions.fill_routing_gradient(result("weights"), terms, grad, down_bias, expert_ids, schedule)
    if "gate_up_bias" in wanted:
        reductions.fill_bias_gradient(result("gate_up_bias"), grad_pre_activation, schedule)
        if not interleaved:
            grads["gate_up_bias"] = torch.cat(grads["gate_up_bias"].unflatten(1, (-1, 2)).unbind(2), dim=1)
    if "down_bias" in wanted:
        reductions.fill_bias_gradient(result("down_bias"), grad, schedule, weights)
    return grads
