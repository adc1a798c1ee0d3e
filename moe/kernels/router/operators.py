"""The fused router as `torch.library` operators. Triton is imported when one first runs."""

from typing import Any

import torch
from torch import Tensor

from moe.kernels.recomputation import once
from moe.kernels.router.rule import Rule
from moe.kernels.shortcut import with_shortcut


def fused_routing(logits: Tensor, bias: Tensor, mask: Tensor, rule: Rule) -> tuple[Tensor, ...]:
    """Routes fp32 `logits` [B * S, E], whose real tokens are true in `mask` [B, S]. The `bias` [E] steers the choice.

    Returns the weights [T, K] (0 at padding) and the ids [T, K] (E at padding), then each sequence's counts [B, E] and
    its sums of normalised scores [B, E], of logsumexp squared [B], of top scores [B] and of tokens [B].
    """
    return _call(logits, bias, mask, *rule)


def _run_forward(
    logits: Tensor,
    bias: Tensor,
    mask: Tensor,
    score: str,
    renormalize: bool,
    scale: float,
    k: int,
    groups: int,
    keep_groups: int,
    group_score_top: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    rule = Rule(score, renormalize, scale, k, groups, keep_groups, group_score_top)
    rule.check(logits, bias)
    if mask.ndim != 2 or mask.numel() != logits.shape[0]:
        raise ValueError(f"The mask {list(mask.shape)} must be [B, S], for logits {list(logits.shape)} of [B * S, E].")
    return once(lambda: _launch(logits, bias, mask, rule))  # type: ignore[return-value]


def _launch(logits: Tensor, bias: Tensor, mask: Tensor, rule: Rule) -> tuple[Tensor, ...]:
    import moe.kernels.router.slots as slots

    results = _empty_results(logits, mask, rule.k)
    with torch.cuda.device_of(logits):
        slots.fill_routing(results, logits.contiguous(), bias.contiguous(), mask.contiguous(), rule)
    return results


def _run_backward(
    grad_weights: Tensor | None,
    grad_score_sums: Tensor | None,
    grad_z_sums: Tensor | None,
    logits: Tensor,
    expert_ids: Tensor,
    length: int,
    score: str,
    renormalize: bool,
    scale: float,
) -> Tensor:
    import moe.kernels.router.slots as slots

    result = logits.new_empty(logits.shape)
    given = [None if grad is None else grad.contiguous() for grad in (grad_weights, grad_score_sums, grad_z_sums)]
    with torch.cuda.device_of(logits):
        slots.fill_gradient(
            result, given, logits.contiguous(), expert_ids.contiguous(), length, score, renormalize, scale
        )
    return result


def _empty_results(logits: Tensor, mask: Tensor, k: int) -> tuple[Tensor, ...]:
    (tokens, num_experts), batch, empty = logits.shape, mask.shape[0], logits.new_empty
    return (
        empty((tokens, k)),  # first, because opcheck adds the other results to this one's sum
        empty((tokens, k), dtype=torch.int64),
        empty((batch, num_experts), dtype=torch.int64),
        empty((batch, num_experts)),
        empty((batch,)),
        empty((batch,)),
        empty((batch,), dtype=torch.int64),
    )


def _fake_forward(logits: Tensor, bias: Tensor, mask: Tensor, *rule: Any) -> tuple[Tensor, ...]:
    return _empty_results(logits, mask, Rule(*rule).k)


def _fake_backward(*arguments: Any) -> Tensor:
    return arguments[3].new_empty(arguments[3].shape)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    logits, _, mask, score, renormalize, scale = inputs[:6]
    ctx.settings = mask.shape[1], score, renormalize, scale
    ctx.save_for_backward(logits, output[1])
    ctx.mark_non_differentiable(output[5])
    ctx.set_materialize_grads(False)  # each gradient of zeros would be one more launch


def _differentiate(ctx: Any, *grads: Tensor | None, dispatch: bool = True) -> tuple[Tensor | None, ...]:
    run = backward if dispatch else _run_backward
    return run(grads[0], grads[3], grads[4], *ctx.saved_tensors, *ctx.settings), *(None,) * 9


forward = torch.library.custom_op("moe::fused_routing", _run_forward, mutates_args=())
backward = torch.library.custom_op("moe::fused_routing_backward", _run_backward, mutates_args=())
forward.register_fake(_fake_forward)
backward.register_fake(_fake_backward)
_call = with_shortcut(forward, _run_forward, _keep, _differentiate)
