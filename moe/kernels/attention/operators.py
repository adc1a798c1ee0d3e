"""Attention within documents as two `torch.library` operators. Triton is imported when one first runs."""

import math
from typing import Any

import torch
from torch import Tensor

LARGEST_HEAD = 256


def attend_within(
    query: Tensor, key: Tensor, value: Tensor, spans: Tensor, scale: float, sinks: Tensor | None = None
) -> Tensor:
    """Each [B, S, heads, size]. `spans` [2, B, S] has the first key of each query, and the end of each key's queries.

    `sinks` [heads] are logits that join each softmax.
    """
    if sinks is None:
        return forward(query, key, value, spans, scale)[0]
    return _WithSinks.apply(query, key, value, spans, scale, sinks.float())


class _WithSinks(torch.autograd.Function):
    """A sink only adds to the softmax's denominator. Given the larger one, the backward kernels need no change."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, spans: Tensor, scale: float, sinks: Tensor
    ) -> Tensor:
        output, of_keys = forward(query, key, value, spans, scale)
        of_sinks = sinks[:, None] * math.log2(math.e)
        log_sums = torch.logaddexp2(of_keys, of_sinks)
        output = (output * (of_keys - log_sums).exp2().mT[..., None]).to(output.dtype).contiguous()
        ctx.scale = scale
        ctx.save_for_backward(of_sinks, output, log_sums, query, key, value, spans)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        of_sinks, output, log_sums, *inputs = ctx.saved_tensors
        by_query = (of_sinks - log_sums).exp2() * (grad.float() * output).sum(-1).mT  # [B, heads, S]
        return *backward(grad, output, log_sums, *inputs, ctx.scale), None, None, -by_query.sum((0, 2))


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
