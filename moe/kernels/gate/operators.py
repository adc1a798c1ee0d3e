"""The fused gate as two `torch.library` operators. Triton is imported when one first runs."""

from typing import Any

import torch
from torch import Tensor

from moe.kernels.shortcut import with_shortcut


def fused_gate(hidden: Tensor, weight: Tensor) -> Tensor:
    """bf16 `hidden` [T, H] and fp32 `weight` [E, H] -> fp32 logits [T, E]."""
    return _call(hidden, weight)


def _run_forward(hidden: Tensor, weight: Tensor) -> Tensor:
    logits = _empty_logits(hidden, weight)
    if hidden.shape[0]:
        import moe.kernels.gate.products as products

        with torch.cuda.device_of(hidden):
            products.fill_logits(logits, hidden.contiguous(), products.split_weight(weight.contiguous()))
    return logits


def _run_backward(
    grad: Tensor, hidden: Tensor, weight: Tensor, for_hidden: bool, for_weight: bool
) -> tuple[Tensor, Tensor]:
    """The gradients of `hidden` and `weight`. One that is not asked for is empty."""
    import moe.kernels.gate.products as products

    grad_hidden, grad_weight = _empty_gradients(grad, hidden, weight, for_hidden, for_weight)
    if not hidden.shape[0]:
        return grad_hidden, grad_weight.zero_()
    with torch.cuda.device_of(hidden):
        grad_terms = products.split_grad(grad.contiguous())
        if for_hidden:  # only 3E deep, and rounded to bf16 in the end, so truncation does not matter
            torch.mm(grad_terms, products.split_weight(weight.contiguous()), out=grad_hidden)
        if for_weight:
            products.fill_weight_gradient(grad_weight, hidden.contiguous(), grad_terms)
    return grad_hidden, grad_weight


def _empty_logits(hidden: Tensor, weight: Tensor) -> Tensor:
    if (
        (hidden.dtype, weight.dtype) != (torch.bfloat16, torch.float32)
        or (hidden.ndim, weight.ndim) != (2, 2)
        or hidden.shape[1] != weight.shape[1]
        or hidden.device != weight.device
    ):
        got = " and ".join(f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}" for tensor in (hidden, weight))
        raise ValueError(f"The fused gate needs bf16 hidden [T, H] and an fp32 weight [E, H] on one device; got {got}.")
    return weight.new_empty((hidden.shape[0], weight.shape[0]))


def _empty_gradients(
    grad: Tensor, hidden: Tensor, weight: Tensor, for_hidden: bool, for_weight: bool
) -> tuple[Tensor, Tensor]:
    return hidden.new_empty(hidden.shape if for_hidden else (0,)), weight.new_empty(
        weight.shape if for_weight else (0,)
    )


def _keep(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _differentiate(ctx: Any, grad: Tensor, dispatch: bool = True) -> tuple[Tensor | None, ...]:
    grads = (backward if dispatch else _run_backward)(grad, *ctx.saved_tensors, *ctx.needs_input_grad)
    return tuple(each if wanted else None for each, wanted in zip(grads, ctx.needs_input_grad, strict=True))


forward = torch.library.custom_op("moe::fused_gate", _run_forward, mutates_args=())
backward = torch.library.custom_op("moe::fused_gate_backward", _run_backward, mutates_args=())
forward.register_fake(_empty_logits)
backward.register_fake(_empty_gradients)
_call = with_shortcut(forward, _run_forward, _keep, _differentiate)
