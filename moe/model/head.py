"""The head, and the language-model loss in the same pass.

Given targets, it makes the logits for some tokens at a time, and carries their gradient through its matrix at once.
So the logits [T, V] are never held, and nothing is computed twice. The loss's arithmetic is fp32.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe.experts.backend import compute_dtype
from moe.kernels.policy import FUSED, KernelPolicy

_CHUNK_LOGITS = 2**28
_MOST_CHUNKS = 8  # since the matrix's gradient may be a bf16 sum over them


class Losses(NamedTuple):
    """Nats."""

    total: Tensor  # a sum, so that batches of any size can be added and divided once
    by_token: Tensor  # [B, S], with no gradient, and 0 where a token does not count


class _Scoring(nn.Module):
    kernels = FUSED
    weight: Tensor

    def forward(self, hidden: Tensor, targets: Tensor | None = None, counted: Tensor | None = None) -> Any:
        """The logits [B, S, V], or given `targets` [B, S], the `Losses` of the tokens that are `counted`."""
        if targets is None:
            return F.linear(hidden, self.weight)
        return head_losses(hidden, self.weight, targets, counted, self.kernels)


class Head(_Scoring, nn.Linear):
    role = "head"

    def __init__(self, hidden: int, vocab_size: int) -> None:
        super().__init__(hidden, vocab_size, bias=False)


class TiedHead(_Scoring):
    """Multiplies by the embedding's matrix, which stays that module's alone, so that it is stored and sharded once."""

    def __init__(self, embedding: nn.Embedding) -> None:
        super().__init__()
        self._embedding, self.out_features = (embedding,), embedding.num_embeddings

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self._embedding[0].weight


def head_losses(
    hidden: Tensor, weight: Tensor, targets: Tensor, counted: Tensor | None, kernels: KernelPolicy
) -> Losses:
    """The cross-entropy of `hidden` [B, S, H] times `weight` [V, H]. None counts every token."""
    dtype = compute_dtype(hidden)
    # A function cannot tell from within that gradients are off.
    hidden, weight = ((each if torch.is_grad_enabled() else each.detach()).to(dtype) for each in (hidden, weight))
    counted = torch.ones_like(targets, dtype=torch.bool) if counted is None else counted
    columns = (each.reshape(-1, 1).contiguous() for each in (targets.masked_fill(~counted, 0), counted))
    with torch.autocast(hidden.device.type, enabled=False):
        total, by_token = _HeadLosses.apply(hidden.flatten(0, 1), weight, *columns, kernels)
    return Losses(total, by_token.view_as(targets))


def chunk_tokens(tokens: int, vocab_size: int) -> int:
    """Those whose logits exist at once."""
    chunks = min(math.ceil(tokens * vocab_size / _CHUNK_LOGITS), _MOST_CHUNKS)
    return math.ceil(tokens / chunks)


def score_logits(logits: Tensor, targets: Tensor, scale: Tensor | None, kernels: KernelPolicy) -> Tensor:
    """The losses [T, 1] of contiguous logits [T, V]. With a `scale` [T, 1], those turn into their gradient times it."""
    if kernels.serves(logits):
        from moe.kernels.step.loss import overwrite_with_gradient, token_losses

        losses, sums = token_losses(logits, targets)
        if scale is not None:
            overwrite_with_gradient(logits, targets, sums, scale)
        return losses
    logs = logits.log_softmax(-1, dtype=torch.float32)
    chosen = logs.gather(-1, targets)
    if scale is not None:
        logits.copy_(logs.exp_().scatter_(-1, targets, chosen.expm1()).mul_(scale))
    return -chosen


class _HeadLosses(torch.autograd.Function):
    """Forward finds the gradients of the total, and backward only scales them."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, counted: Tensor, kernels: KernelPolicy
    ) -> tuple[Tensor, Tensor]:
        wanted, rows = ctx.needs_input_grad, chunk_tokens(len(hidden), len(weight))
        grad_hidden = hidden.new_empty(hidden.shape) if wanted[0] else None
        grad_weight = weight.new_empty(weight.shape) if wanted[1] else None

        def score(chunk: slice) -> Tensor:
            logits = F.linear(hidden[chunk], weight)
            losses = score_logits(logits, targets[chunk], counted[chunk].float() if any(wanted) else None, kernels)
            if grad_hidden is not None:
                torch.mm(logits, weight, out=grad_hidden[chunk])
            if grad_weight is not None:
                grad_weight.addmm_(logits.T, hidden[chunk], beta=min(chunk.start, 1))
            return losses

        losses = torch.cat([score(slice(start, start + rows)) for start in range(0, len(hidden), rows)])
        ctx.kernels = kernels
        ctx.save_for_backward(grad_hidden, grad_weight)
        ctx.mark_non_differentiable(losses.masked_fill_(~counted, 0))
        return losses.sum(), losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        scaled = (None if each is None else _scale(each, grad, ctx.kernels) for each in ctx.saved_tensors)
        return *scaled, None, None, None


def _scale(gradient: Tensor, factor: Tensor, kernels: KernelPolicy) -> Tensor:
    """In place."""
    if kernels.passes(gradient):
        from moe.kernels.step.gradients import scale_by

        return scale_by(gradient, factor)
    return gradient.mul_(factor.reshape(1))  # without an axis, a GPU would round it to bf16 first
