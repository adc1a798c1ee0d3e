"""Frozen experts with LoRA's factors, as `torch.library` operators. Triton is imported when one first runs."""

from typing import Any

import torch
from torch import Tensor

from moe.kernels.experts.buffers import Factors, Form, Inputs, Schedule, empty_gradient
from moe.kernels.experts.operators import empty_results
from moe.kernels.shortcut import with_shortcut


def adapted_experts(
    inputs: Inputs, factors: Factors, expert_ids: Tensor, form: Form, max_slots: int | None = None
) -> Tensor:
    """As `fused_experts`. The factors take a gradient, and the matrices and their biases take none."""
    if any(each is not None and each.requires_grad for each in inputs[2:]):
        raise ValueError("Experts that have adapters must be frozen, and these ask for a gradient.")
    return _call(*inputs, *factors, expert_ids, *form, max_slots)[0]


def _run_forward(
    hidden: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    gate_up_a: Tensor,
    gate_up_b: Tensor,
    down_a: Tensor,
    down_b: Tensor,
    expert_ids: Tensor,
    activation: str,
    limit: float | None,
    interleaved: bool,
    max_slots: int | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The output, and then what backward needs: the pre-activation [R, 2I] and the schedule."""
    from moe.kernels.experts.adapted_passes import run_forward

    inputs = Inputs(hidden, weights, gate_up, down, gate_up_bias, down_bias)
    factors, form = Factors(gate_up_a, gate_up_b, down_a, down_b), Form(activation, limit, interleaved)
    output, pre_activation, schedule = empty_results(hidden, gate_up, expert_ids, max_slots)
    with torch.cuda.device_of(hidden):
        run_forward(output, pre_activation, schedule, inputs, factors, expert_ids, form)
    return output, pre_activation, *schedule


def _run_backward(
    grad: Tensor, saved: list[Tensor | None], activation: str, limit: float | None, interleaved: bool
) -> list[Tensor]:
    """`saved` is the forward operator's eleven tensors, and then its results after the output."""
    from moe.kernels.experts.adapted_passes import run_backward

    tensors: list[Any] = saved
    inputs, factors, (expert_ids, pre_activation) = Inputs(*tensors[:6]), Factors(*tensors[6:10]), tensors[10:12]
    form = Form(activation, limit, interleaved)
    with torch.cuda.device_of(grad):
        return run_backward(grad, pre_activation, Schedule(*tensors[12:]), inputs, factors, expert_ids, form)


def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    output, pre_activation, schedule = empty_results(arguments[0], arguments[2], arguments[10], arguments[14])
    return output, pre_activation, *schedule


def _fake_backward(grad: Tensor, saved: list[Tensor], *form: Any) -> list[Tensor]:
    return [empty_gradient(tensor) for tensor in (*saved[:2], *saved[6:10])]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.form = inputs[11:14]
    ctx.save_for_backward(*inputs[:11], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)  # or autograd would fill an [R, 2I] gradient with zeros


def _differentiate(ctx: Any, grad: Tensor | None, *_: None, dispatch: bool = True) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * len(ctx.needs_input_grad)
    run: Any = backward if dispatch else _run_backward
    grads = run(grad, list(ctx.saved_tensors), *ctx.form)
    return *grads[:2], *[None] * 4, *grads[2:], *[None] * 5


forward = torch.library.custom_op("moe::adapted_experts", _run_forward, mutates_args=())
backward = torch.library.custom_op("moe::adapted_experts_backward", _run_backward, mutates_args=())
forward.register_fake(_fake_forward)
backward.register_fake(_fake_backward)
_call = with_shortcut(forward, _run_forward, _keep, _differentiate)
