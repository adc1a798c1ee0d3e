"""The fused experts as `torch.library` operators. Triton is imported when one first runs."""

import itertools
from typing import Any

import torch
from torch import Tensor

from moe.kernels.experts.buffers import (
    NO_CASTING,
    Casting,
    Form,
    GradientSums,
    Inputs,
    Schedule,
    empty_gradient,
    empty_schedule,
)
from moe.kernels.shortcut import with_shortcut


def fused_experts(
    inputs: Inputs,
    expert_ids: Tensor,
    form: Form,
    max_slots: int | None = None,
    sums: GradientSums = (None, None),
    casting: Casting = NO_CASTING,
) -> Tensor:
    """The weighted sum [T, H] of the experts `expert_ids` [T, K].

    An id outside [0, E) is a sentinel. `max_slots` bounds the number of other slots; any beyond it are dropped.
    Backward adds a matrix's gradient to its running sum in `sums`, if it has one, and does not return it.
    """
    return _call(*inputs, expert_ids, *form, max_slots, *sums, *casting)[0]


def _run_forward(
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
    gate_up_sum: Tensor | None = None,
    down_sum: Tensor | None = None,
    fp8: bool = False,
    gate_up_casts: Tensor | None = None,
    down_casts: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The output, and then what backward needs: the pre-activation [R, 2I] and the schedule."""
    from moe.kernels.experts.passes import run_forward

    _check_sum(gate_up_sum, gate_up)
    _check_sum(down_sum, down)
    inputs = Inputs(hidden, weights, gate_up, down, gate_up_bias, down_bias)
    form, casting = Form(activation, limit, interleaved), Casting(fp8, gate_up_casts, down_casts)
    output, pre_activation, schedule = empty_results(hidden, gate_up, expert_ids, max_slots)
    with torch.cuda.device_of(hidden):
        run_forward(output, pre_activation, schedule, inputs, expert_ids, form, casting)
    return output, pre_activation, *schedule


def _run_backward(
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
    fp8: bool,
    gate_up_casts: Tensor | None,
    down_casts: Tensor | None,
    wanted: list[bool],
) -> list[Tensor]:
    """The gradients of those of the six inputs that are `wanted`, in their order."""
    from moe.kernels.experts.passes import run_backward

    inputs = Inputs(hidden, weights, gate_up, down, gate_up_bias, down_bias)
    names = [name for name, want in zip(Inputs._fields, wanted, strict=True) if want]
    form, casting = Form(activation, limit, interleaved), Casting(fp8, gate_up_casts, down_casts)
    with torch.cuda.device_of(hidden):
        grads = run_backward(grad, pre_activation, Schedule(*schedule), inputs, expert_ids, form, casting, names)
    return [grads[name] for name in names]


@torch.library.custom_op("moe::fused_experts_backward_into", mutates_args=("gate_up_sum", "down_sum"))
def backward_into(
    gate_up_sum: Tensor | None,
    down_sum: Tensor | None,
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
    fp8: bool,
    gate_up_casts: Tensor | None,
    down_casts: Tensor | None,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """`backward`, which also adds to the sums. An operator that mutates can return no list, so the gradients that are
    not `wanted` are empty.
    """
    from moe.kernels.experts.passes import run_backward

    inputs = Inputs(hidden, weights, gate_up, down, gate_up_bias, down_bias)
    names = [name for name, want in zip(Inputs._fields, wanted, strict=True) if want]
    form, casting = Form(activation, limit, interleaved), Casting(fp8, gate_up_casts, down_casts)
    sums = gate_up_sum, down_sum
    with torch.cuda.device_of(hidden):
        grads = run_backward(grad, pre_activation, Schedule(*schedule), inputs, expert_ids, form, casting, names, sums)
    return tuple(grads[name] if name in grads else grad.new_empty(0) for name in Inputs._fields)  # type: ignore[return-value]


def _check_sum(total: Tensor | None, matrix: Tensor) -> None:
    if total is not None and (
        (total.shape, total.device) != (matrix.shape, matrix.device)
        or total.dtype not in (matrix.dtype, torch.float32)
        or not total.is_contiguous()
    ):
        raise ValueError(
            f"A gradient's sum must be a contiguous {list(matrix.shape)} of {matrix.dtype} or fp32 on {matrix.device}; "
            f"got {list(total.shape)} of {total.dtype} on {total.device}, with strides {total.stride()}."
        )


def empty_results(
    hidden: Tensor, gate_up: Tensor, expert_ids: Tensor, max_slots: int | None
) -> tuple[Tensor, Tensor, Schedule]:
    schedule = empty_schedule(expert_ids, gate_up.shape[0], max_slots)
    return hidden.new_empty(hidden.shape), hidden.new_empty(schedule.slots.shape[0], gate_up.shape[1]), schedule


def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    hidden, _, gate_up, _, _, _, expert_ids, *_, max_slots = arguments[:11]
    output, pre_activation, schedule = empty_results(hidden, gate_up, expert_ids, max_slots)
    return output, pre_activation, *schedule


def _fake_backward(grad: Tensor, *arguments: Any) -> list[Tensor]:
    return [empty_gradient(tensor) for tensor, want in zip(arguments[:6], arguments[-1], strict=True) if want]


@backward_into.register_fake
def _fake_backward_into(_gate_up_sum: Any, _down_sum: Any, grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    pairs = zip(arguments[:6], arguments[-1], strict=True)
    return tuple(empty_gradient(tensor) if want else grad.new_empty(0) for tensor, want in pairs)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.form, ctx.fp8 = inputs[7:10], inputs[13]
    ctx.sums = inputs[11:13]  # not saved tensors: other passes may add to them meanwhile
    ctx.save_for_backward(*inputs[:7], *output[1:], *inputs[14:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)  # or autograd would fill an [R, 2I] gradient with zeros


def _differentiate(ctx: Any, grad: Tensor | None, *_: None, dispatch: bool = True) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * len(ctx.needs_input_grad)
    saved, wanted = ctx.saved_tensors, list(ctx.needs_input_grad[:6])
    arguments = grad, *saved[:8], list(saved[8:-2]), *ctx.form, ctx.fp8, *saved[-2:]
    sums = [total if want else None for total, want in zip(ctx.sums, wanted[2:4], strict=True)]
    if all(total is None for total in sums):
        run: Any = backward if dispatch else _run_backward
        grads = iter(run(*arguments, wanted))
    else:
        wanted[2:4] = (want and total is None for total, want in zip(sums, wanted[2:4], strict=True))
        grads = itertools.compress(backward_into(*sums, *arguments, wanted), wanted)
    return *(next(grads) if want else None for want in wanted), *(None for _ in ctx.needs_input_grad[6:])


forward = torch.library.custom_op("moe::fused_experts", _run_forward, mutates_args=())
backward = torch.library.custom_op("moe::fused_experts_backward", _run_backward, mutates_args=())
forward.register_fake(_fake_forward)
backward.register_fake(_fake_backward)
_call = with_shortcut(forward, _run_forward, _keep, _differentiate)
