"""The fused router as `torch.library` operators. Triton is imported when one first runs."""

from typing import Any

import torch
from torch import Tensor

from moe.kernels.router.rule import Rule
from moe.kernels.support import needs_dispatch


def fused_routing(logits: Tensor, bias: Tensor, mask: Tensor, rule: Rule) -> tuple[Tensor, ...]:
    """Routes fp32 `logits` [B * S, E], whose real tokens are true in `mask` [B, S]. The `bias` [E] steers the choice.

    Returns the weights [T, K] (0 at padding) and the ids [T, K] (E at padding), then each sequence's counts [B, E] and
    its sums of normalised scores [B, E], of logsumexp squared [B], of top scores [B] and of tokens [B].
    """
    if needs_dispatch(logits):
        return forward(logits, bias, mask, *rule)
    return _Undispatched.apply(logits, bias, mask, rule)


def _run_forward(logits: Tensor, bias: Tensor, mask: Tensor, rule: Rule) -> tuple[Tensor, ...]:
    rule.check(logits, bias)
    if mask.ndim != 2 or mask.numel() != logits.shape[0]:
        raise ValueError(f"The mask {list(mask.shape)} must be [B, S], for logits {list(logits.shape)} of [B * S, E].")
    import moe.kernels.router.slots as slots

    results = _empty_results(logits, mask, rule.k)
    with torch.cuda.device_of(logits):
        slots.fill_routing(results, logits.contiguous(), bias.contiguous(), mask.contiguous(), rule)
    return results


def _run_backward(
    grads: tuple[Tensor | None, ...], logits: Tensor, expert_ids: Tensor, length: int, *weighing: Any
) -> Tensor:
    import moe.kernels.router.slots as slots

    result, given = logits.new_empty(logits.shape), [None if grad is None else grad.contiguous() for grad in grads]
    with torch.cuda.device_of(logits):
        slots.fill_gradient(result, given, logits.contiguous(), expert_ids.contiguous(), length, *weighing)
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


@torch.library.custom_op("moe::fused_routing", mutates_args=())
def forward(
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
    return _run_forward(logits, bias, mask, rule)  # type: ignore[return-value]


@torch.library.custom_op("moe::fused_routing_backward", mutates_args=())
def backward(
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
    grads = grad_weights, grad_score_sums, grad_z_sums
    return _run_backward(grads, logits, expert_ids, length, score, renormalize, scale)


@forward.register_fake
def _fake_forward(logits: Tensor, bias: Tensor, mask: Tensor, *rule: Any) -> tuple[Tensor, ...]:
    return _empty_results(logits, mask, Rule(*rule).k)


@backward.register_fake
def _fake_backward(*arguments: Any) -> Tensor:
    return arguments[3].new_empty(arguments[3].shape)


def _keep(ctx: Any, logits: Tensor, mask: Tensor, rule: Rule, output: tuple[Tensor, ...]) -> None:
    ctx.settings = mask.shape[1], rule.score, rule.renormalize, rule.scale
    ctx.save_for_backward(logits, output[1])
    ctx.mark_non_differentiable(output[5])
    ctx.set_materialize_grads(False)  # each gradient of zeros would be one more launch


def _set_up(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _keep(ctx, inputs[0], inputs[2], Rule(*inputs[3:]), output)


def _differentiate(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    return backward(grads[0], grads[3], grads[4], *ctx.saved_tensors, *ctx.settings), *(None,) * 9


forward.register_autograd(_differentiate, setup_context=_set_up)


class _Undispatched(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, bias: Tensor, mask: Tensor, rule: Rule) -> tuple[Tensor, ...]:
        output = _run_forward(logits, bias, mask, rule)
        _keep(ctx, logits, mask, rule, output)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() or torch.compiler.is_compiling():  # the operator refuses a second derivative
            return _differentiate(ctx, *grads)[:4]
        logits, expert_ids = ctx.saved_tensors
        return _run_backward((grads[0], grads[3], grads[4]), logits, expert_ids, *ctx.settings), None, None, None
