"""Attention within documents as two `torch.library` operators. Triton is imported when one first runs."""

from typing import Any

import torch
from torch import Tensor

LARGEST_HEAD = 256


def attend_within(query: Tensor, key: Tensor, value: Tensor, spans: Tensor, scale: float) -> Tensor:
    """Each [B, S, heads, size]. `spans` [2, B, S] has where each token's document starts, and where the next does."""
    return forward(query, key, value, spans, scale)[0]


def _run_forward(query: Tensor, key: Tensor, value: Tensor, spans: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    import moe.kernels.attention.passes as passes

    results = _empty_results(query, key, value, spans, scale)
    with torch.cuda.device_of(query):
        passes.fill_output(
            *results, query.contiguous(), key.contiguous(), value.contiguous(), spans.contiguous(), scale
        )
    return results


def _run_backward(
    grad: Tensor,
    output: Tensor,
    log_sums: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    import moe.kernels.attention.passes as passes

    with torch.cuda.device_of(query):
        tensors: Any = (each.contiguous() for each in (grad, output, log_sums, query, key, value, spans))
        return passes.gradients(scale, *tensors)


def _empty_results(query: Tensor, key: Tensor, value: Tensor, spans: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The output, and the base-2 logarithm of each softmax's denominator."""
    batch, length, heads, _ = query.shape
    output = query.new_empty(batch, length, heads, value.shape[-1])
    return output, query.new_empty(batch, heads, length, dtype=torch.float32)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale = inputs
    ctx.save_for_backward(*output, *tensors)
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *backward(grad, *ctx.saved_tensors, ctx.scale), None, None


forward = torch.library.custom_op("moe::attend_within", _run_forward, mutates_args=())
backward = torch.library.custom_op("moe::attend_within_backward", _run_backward, mutates_args=())
forward.register_fake(_empty_results)
backward.register_fake(lambda *inputs: tuple(each.new_empty(each.shape) for each in inputs[3:6]))
forward.register_autograd(_differentiate, setup_context=_keep)
