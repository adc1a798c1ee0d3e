"""The order of the kernels for frozen experts with LoRA's factors. No merged matrix is formed, nor its gradient.

Each wide product adds the factors' share to its tiles. All the other products have only the rank as their columns.
"""

from torch import Tensor

from moe.kernels.experts import reductions
from moe.kernels.experts.buffers import Factors, Form, Inputs, Schedule, empty_gradient
from moe.kernels.experts.passes import all_dense, fill_idle
from moe.kernels.experts.row_products import LowRank, back_through_activation, project, project_tokens, project_up
from moe.kernels.experts.schedule import build_schedule
from moe.kernels.experts.tiling import Tiling, Tilings, choose_tilings, narrow_tiling
from moe.kernels.experts.weight_gradient import fill_from_rows, fill_weight_gradient


def run_forward(
    output: Tensor,
    pre_activation: Tensor,
    schedule: Schedule,
    inputs: Inputs,
    factors: Factors,
    expert_ids: Tensor,
    form: Form,
) -> None:
    """Fills the first three arguments."""
    if len(pre_activation) == 0:
        fill_idle(output, schedule)
        return
    hidden, weights, gate_up, down, gate_up_bias, down_bias = all_dense(inputs)
    gate_up_a, gate_up_b, down_a, down_b = (factor.contiguous() for factor in factors)
    expert_ids, (wide, narrow) = expert_ids.contiguous(), _tilings(gate_up, down, factors)

    build_schedule(expert_ids, len(gate_up), schedule)
    plus = LowRank(project_tokens(hidden, gate_up_a, schedule, narrow), gate_up_b)
    inner = project_up(hidden, gate_up, gate_up_bias, pre_activation, schedule, form, wide.up, plus)
    rows = project(inner, down, schedule, wide.plain, LowRank(project(inner, down_a, schedule, narrow), down_b))
    reductions.fill_combined(output, rows, schedule, weights, down_bias, expert_ids)
    reductions.clear_unused_rows(pre_activation, schedule)


def run_backward(
    grad: Tensor,
    pre_activation: Tensor,
    schedule: Schedule,
    inputs: Inputs,
    factors: Factors,
    expert_ids: Tensor,
    form: Form,
) -> list[Tensor]:
    """The gradients of the hidden states, the routing weights and the four factors."""
    grads = [empty_gradient(each) for each in (inputs.hidden, inputs.weights, *factors)]
    if len(pre_activation) == 0:
        return [each.zero_() for each in grads]
    hidden, weights, gate_up, down, _, down_bias = all_dense(inputs)
    grad, (wide, narrow) = grad.contiguous(), _tilings(gate_up, down, factors)
    grad_hidden, grad_weights, *others = grads
    results, flipped = Factors(*others), Factors._make(factor.mT.contiguous() for factor in factors)

    before_down_b = project_tokens(grad, flipped.down_b, schedule, narrow)
    grad_pre_activation, weighted, terms = back_through_activation(
        grad, down.mT, weights, pre_activation, schedule, form, wide.back, LowRank(before_down_b, flipped.down_a)
    )
    after_down_a = project(weighted, factors.down_a.contiguous(), schedule, narrow)
    fill_weight_gradient(results.down_b, grad, after_down_a, schedule, narrow)
    fill_from_rows(results.down_a.mT, weighted, before_down_b, schedule, narrow)
    del weighted

    before_gate_up_b = project(grad_pre_activation, flipped.gate_up_b, schedule, narrow)
    after_gate_up_a = project_tokens(hidden, factors.gate_up_a.contiguous(), schedule, narrow)
    fill_from_rows(results.gate_up_b, grad_pre_activation, after_gate_up_a, schedule, narrow)
    fill_weight_gradient(results.gate_up_a.mT, hidden, before_gate_up_b, schedule, narrow)
    rows = project(grad_pre_activation, gate_up.mT, schedule, wide.plain, LowRank(before_gate_up_b, flipped.gate_up_a))
    reductions.fill_combined(grad_hidden, rows, schedule)
    reductions.fill_routing_gradient(grad_weights, terms, grad, down_bias, expert_ids.contiguous(), schedule)
    return grads


def _tilings(gate_up: Tensor, down: Tensor, factors: Factors) -> tuple[Tilings, Tiling]:
    """A program takes one tile: a persistent one has no shared memory left for the factors, whatever their rank."""
    wide = Tilings._make(tiling._replace(persistent=0) for tiling in choose_tilings(gate_up, down))
    return wide, narrow_tiling(factors.down_a.shape[1], down.dtype)
