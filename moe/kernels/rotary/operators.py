"""The fused norm and rotation as two `torch.library` operators. Triton is imported when one first runs."""

from typing import Any

import torch
from torch import Tensor

from moe.kernels.shortcut import with_shortcut


def norm_and_rotate(heads: Tensor, weight: Tensor, rotary: Tensor, eps: float) -> Tensor:
    """`heads` [B, S, N, D], RMS-normed with `weight` [D] or [N * D], then turned by `rotary` [2, S, 1, pairs]."""
    return _call(heads, weight, rotary, eps)


def _run_forward(heads: Tensor, weight: Tensor, rotary: Tensor, eps: float) -> Tensor:
    import moe.kernels.rotary.passes as passes

    result = _empty_result(heads, weight, rotary, eps)
    with torch.cuda.device_of(heads):
        passes.fill_turned(result, heads.contiguous(), weight.contiguous(), rotary.contiguous(), eps)
    return result


def _run_backward(grad: Tensor, heads: Tensor, weight: Tensor, rotary: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    import moe.kernels.rotary.passes as passes

    with torch.cuda.device_of(heads):
        return passes.gradients(grad.contiguous(), heads.contiguous(), weight.contiguous(), rotary.contiguous(), eps)


def _empty_result(heads: Tensor, weight: Tensor, rotary: Tensor, eps: float) -> Tensor:
    _, length, count, size = heads.shape
    fits = rotary.shape[:-1] == (2, length, 1) and 2 * rotary.shape[-1] <= size
    if size % 2 or not fits or weight.shape not in ((size,), (count * size,)):
        shapes = ", ".join(str(list(each.shape)) for each in (heads, weight, rotary))
        raise ValueError(f"The fused rotation cannot take heads, a norm and a table of {shapes}.")
    return heads.new_empty(heads.shape)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.eps = inputs
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, grad: Tensor, dispatch: bool = True) -> tuple[Tensor | None, ...]:
    run: Any = backward if dispatch else _run_backward
    return *run(grad, *ctx.saved_tensors, ctx.eps), None, None


forward = torch.library.custom_op("moe::norm_and_rotate", _run_forward, mutates_args=())
backward = torch.library.custom_op("moe::norm_and_rotate_backward", _run_backward, mutates_args=())
forward.register_fake(_empty_result)
backward.register_fake(lambda grad, heads, weight, *_: (heads.new_empty(heads.shape), weight.new_empty(weight.shape)))
_call = with_shortcut(forward, _run_forward, _keep, _differentiate)
