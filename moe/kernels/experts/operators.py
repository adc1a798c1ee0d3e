"""The fused experts as two `torch.library` operators. Triton is imported when one first runs."""

from typing import Any

import torch
from torch import Tensor

from moe.kernels.experts.buffers import Form, Inputs, Schedule, empty_gradient, empty_schedule


def fused_experts(inputs: Inputs, expert_ids: Tensor, form: Form, max_slots: int | None = None) -> Tensor:
    """The weighted sum [T, H] of the experts `expert_ids` [T, K].

    An id outside [0, E) is a sentinel. `max_slots` bounds the number of other slots; any beyond it are dropped.
    """
    return forward(*inputs, expert_ids, *form, max_slots)[0]


@torch.library.custom_op("moe::fused_experts", mutates_args=())
def forward(
    hidden: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    expert_ids: Tensor,
    activation: str,
    limit: float | None,
    interleaved: bool,
    max_slots: int | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The output, and then what backward needs: the pre-activation [R, 2I] and the schedule."""
    from moe.kernels.experts.passes import run_forward

    inputs = Inputs(hidden, weights, gate_up, down, gate_up_bias, down_bias)
    output, pre_activation, schedule = _empty_results(hidden, gate_up, expert_ids, max_slots)
    with torch.cuda.device_of(hidden):
        run_forward(output, pre_activation, schedule, inputs, expert_ids, Form(activation, limit, interleaved))
    return output, pre_activation, *schedule


@torch.library.custom_op("moe::fused_experts_backward", mutates_args=())
def backward(
    grad: Tensor,
    hidden: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    expert_ids: Tensor,
    pre_activation: Tensor,
    schedule: list[Tensor],
    activation: str,
    limit: float | None,
    interleaved: bool,
    wanted: list[bool],
) -> list[Tensor]:
    """The gradients of those of the six inputs that are `wanted`, in their order."""
    from moe.kernels.experts.passes import run_backward

    inputs = Inputs(hidden, weights, gate_up, down, gate_up_bias, down_bias)
    names = [name for name, want in zip(Inputs._fields, wanted, strict=True) if want]
    form = Form(activation, limit, interleaved)
    with torch.cuda.device_of(hidden):
        grads = run_backward(grad, pre_activation, Schedule(*schedule), inputs, expert_ids, form, names)
    return [grads[name] for name in names]


def _empty_results(
    hidden: Tensor, gate_up: Tensor, expert_ids: Tensor, max_slots: int | None
) -> tuple[Tensor, Tensor, Schedule]:
    schedule = empty_schedule(expert_ids, gate_up.shape[0], max_slots)
    return hidden.new_empty(hidden.shape), hidden.new_empty(schedule.slots.shape[0], gate_up.shape[1]), schedule


@forward.register_fake
def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    hidden, _, gate_up, _, _, _, expert_ids, *_, max_slots = arguments
    output, pre_activation, schedule = _empty_results(hidden, gate_up, expert_ids, max_slots)
    return output, pre_activation, *schedule


@backward.register_fake
def _fake_backward(grad: Tensor, *arguments: Any) -> list[Tensor]:
    return [empty_gradient(tensor) for tensor, want in zip(arguments[:6], arguments[-1], strict=True) if want]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.form = inputs[7:10]
    ctx.save_for_backward(*inputs[:7], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)  # or autograd would fill an [R, 2I] gradient with zeros


def _differentiate(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * len(ctx.needs_input_grad)
    saved = ctx.saved_tensors
    grads = iter(backward(grad, *saved[:8], list(saved[8:]), *ctx.form, list(ctx.needs_input_grad[:6])))
    return tuple(next(grads) if want else None for want in ctx.needs_input_grad)


forward.register_autograd(_differentiate, setup_context=_keep)
