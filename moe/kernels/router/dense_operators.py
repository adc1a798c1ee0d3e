"""The fused router with [T, E] results, as `torch.library` operators. Triton is imported when one first runs."""

from typing import Any

import torch
from torch import Tensor

from moe.kernels.router.rule import Rule


def fused_dense_routing(logits: Tensor, bias: Tensor | None, rule: Rule) -> tuple[Tensor, ...]:
    """fp32 `logits` [..., E] -> the weights (0 if not chosen), normalised scores and routing map, all [..., E]."""
    if logits.ndim == 2:
        return forward(logits, bias, *rule)
    return tuple(each.view(logits.shape) for each in forward(logits.reshape(-1, logits.shape[-1]), bias, *rule))


@torch.library.custom_op("moe::fused_dense_routing", mutates_args=())
def forward(
    logits: Tensor,
    bias: Tensor | None,
    score: str,
    renormalize: bool,
    scale: float,
    k: int,
    groups: int,
    keep_groups: int,
    group_score_top: int,
) -> tuple[Tensor, Tensor, Tensor]:
    from moe.kernels.router.dense import fill_routing

    rule = Rule(score, renormalize, scale, k, groups, keep_groups, group_score_top)
    rule.check(logits, bias)
    results = _empty_results(logits)
    with torch.cuda.device_of(logits):
        fill_routing(results, logits.contiguous(), None if bias is None else bias.contiguous(), rule)
    return results


@torch.library.custom_op("moe::fused_dense_routing_backward", mutates_args=())
def backward(
    grad_weights: Tensor | None,
    grad_scores: Tensor | None,
    logits: Tensor,
    routing_map: Tensor,
    score: str,
    renormalize: bool,
    scale: float,
) -> Tensor:
    from moe.kernels.router.dense import fill_gradient

    result = logits.new_empty(logits.shape)
    grads = [None if grad is None else grad.contiguous() for grad in (grad_weights, grad_scores)]
    with torch.cuda.device_of(logits):
        fill_gradient(result, grads, logits.contiguous(), routing_map.contiguous(), score, renormalize, scale)
    return result


@forward.register_fake
def _fake_forward(logits: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return _empty_results(logits)


@backward.register_fake
def _fake_backward(grad_weights: Tensor | None, grad_scores: Tensor | None, logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape)


def _empty_results(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    shape = logits.shape
    return logits.new_empty(shape), logits.new_empty(shape), logits.new_empty(shape, dtype=torch.bool)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.weighing = inputs[2:5]
    ctx.save_for_backward(inputs[0], output[2])
    ctx.set_materialize_grads(False)  # callers use the weights or the scores, and the other's gradient is [T, E]


def _differentiate(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    return backward(*grads[:2], *ctx.saved_tensors, *ctx.weighing), *(None,) * 8


forward.register_autograd(_differentiate, setup_context=_keep)
