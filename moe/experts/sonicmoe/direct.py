"""The fast path: `passes` as one `torch.library` operator for each direction. Triton is imported when one runs."""

from typing import Any

import torch
from torch import Tensor

from moe.experts.backend import Hints
from moe.experts.weights import ExpertWeights
from moe.kernels.experts.buffers import Inputs, Schedule, empty_schedule
from moe.kernels.shortcut import with_shortcut


def compute(hidden: Tensor, expert_ids: Tensor, weights: Tensor, experts: ExpertWeights, hints: Hints) -> Tensor:
    inputs = hidden, weights, experts.gate_up, experts.down, experts.gate_up_bias, experts.down_bias, expert_ids
    dense = (None if tensor is None else tensor.contiguous() for tensor in inputs)
    return _call(*dense, experts.activation.name, experts.interleaved, hints.max_slots, *hints.gradient_sums)[0]


def _run_forward(
    hidden: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    expert_ids: Tensor,
    activation: str,
    interleaved: bool,
    max_slots: int | None,
    gate_up_sum: Tensor | None,
    down_sum: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The output, and then what backward needs: the pre-activation [R, 2I], the offsets [E + 1] and the schedule."""
    from moe.experts.sonicmoe.passes import run_forward

    for total, matrix in ((gate_up_sum, gate_up), (down_sum, down)):
        if total is not None and (total.shape != matrix.shape or not total.is_contiguous()):
            raise ValueError(
                f"A gradient's sum must be a contiguous {list(matrix.shape)}; "
                f"got {list(total.shape)}, with strides {total.stride()}."
            )
    inputs = Inputs(hidden, weights, gate_up, down, gate_up_bias, down_bias)
    output, pre_activation, offsets, schedule = _empty_results(hidden, gate_up, expert_ids, max_slots)
    with torch.cuda.device_of(hidden):
        run_forward(output, pre_activation, offsets, schedule, inputs, expert_ids, activation, interleaved)
    return output, pre_activation, offsets, *schedule


def _run_backward(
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
    kept: list[Tensor],
    activation: str,
    interleaved: bool,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Adds to the sums, and returns the six inputs' gradients. Those that are not `wanted` are empty."""
    from moe.experts.sonicmoe.passes import run_backward

    inputs, sums = Inputs(hidden, weights, gate_up, down, gate_up_bias, down_bias), (gate_up_sum, down_sum)
    names = [name for name, want in zip(Inputs._fields, wanted, strict=True) if want]
    state = kept[0], kept[1], Schedule(*kept[2:])
    with torch.cuda.device_of(hidden):
        grads = run_backward(grad.contiguous(), *state, inputs, expert_ids, activation, interleaved, names, sums)
    return tuple(grads[name] if name in grads else grad.new_empty(0) for name in Inputs._fields)  # type: ignore[return-value]


def _empty_results(
    hidden: Tensor, gate_up: Tensor, expert_ids: Tensor, max_slots: int | None
) -> tuple[Tensor, Tensor, Tensor, Schedule]:
    schedule = empty_schedule(expert_ids, gate_up.shape[0], max_slots)
    pre_activation = hidden.new_empty(schedule.slots.shape[0], gate_up.shape[1])
    return hidden.new_empty(hidden.shape), pre_activation, schedule.slots.new_empty(gate_up.shape[0] + 1), schedule


def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    hidden, _, gate_up, _, _, _, expert_ids, _, _, max_slots, _, _ = arguments
    *results, schedule = _empty_results(hidden, gate_up, expert_ids, max_slots)
    return *results, *schedule


def _fake_backward(_gate_up_sum: Any, _down_sum: Any, grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    pairs = zip(arguments[:6], arguments[-1], strict=True)
    return tuple(tensor.new_empty(tensor.shape) if want else grad.new_empty(0) for tensor, want in pairs)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.form, ctx.sums = inputs[7:9], inputs[10:]  # not saved tensors: other passes may add to them meanwhile
    ctx.save_for_backward(*inputs[:7], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)  # or autograd would fill an [R, 2I] gradient with zeros


def _differentiate(ctx: Any, grad: Tensor | None, *_: None, dispatch: bool = True) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * len(ctx.needs_input_grad)
    saved, wanted = ctx.saved_tensors, list(ctx.needs_input_grad[:6])
    sums = [total if want else None for total, want in zip(ctx.sums, wanted[2:4], strict=True)]
    wanted[2:4] = (want and total is None for total, want in zip(sums, wanted[2:4], strict=True))
    run: Any = _backward if dispatch else _run_backward
    grads = zip(run(*sums, grad, *saved[:7], list(saved[7:]), *ctx.form, wanted), wanted, strict=True)
    return *(each if want else None for each, want in grads), *(None for _ in ctx.needs_input_grad[6:])


_forward = torch.library.custom_op("moe::sonicmoe", _run_forward, mutates_args=())
_backward = torch.library.custom_op("moe::sonicmoe_backward", _run_backward, mutates_args=("gate_up_sum", "down_sum"))
_forward.register_fake(_fake_forward)
_backward.register_fake(_fake_backward)
_call = with_shortcut(_forward, _run_forward, _keep, _differentiate)
