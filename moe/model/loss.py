"""The language-model loss. Its arithmetic is fp32, on a few rows at a time, so all the fp32 logits never exist."""

from typing import Any

import torch
from torch import Tensor

from moe.kernels.policy import PLAIN, KernelPolicy

CHUNK_LOGITS = 2**26


def cross_entropy_sum(logits: Tensor, targets: Tensor, mask: Tensor | None, kernels: KernelPolicy = PLAIN) -> Tensor:
    """Nats summed over the tokens in `mask`. A sum, so that batches of any size can be added and divided once."""
    return cross_entropies(logits, targets, mask, kernels).sum()


def cross_entropies(logits: Tensor, targets: Tensor, mask: Tensor | None, kernels: KernelPolicy = PLAIN) -> Tensor:
    """Each token's nats [B, S], and 0 outside `mask`.

    Where the kernels run, backward overwrites the logits with their gradient.
    """
    losses = _FusedLosses.apply if kernels.serves(logits) else _ChunkedLosses.apply
    if mask is None:
        return losses(logits.flatten(0, 1), targets.reshape(-1, 1)).view_as(targets)
    kept = targets.masked_fill(~mask, 0)
    return losses(logits.flatten(0, 1), kept.reshape(-1, 1)).view_as(targets).masked_fill(~mask, 0)


def _losses(logits: Tensor, targets: Tensor) -> Tensor:
    """[T, V] and [T, 1] -> [T, 1]"""
    return -logits.log_softmax(-1, dtype=torch.float32).gather(-1, targets)


def _chunks(logits: Tensor, *others: Tensor) -> Any:
    rows = max(1, CHUNK_LOGITS // logits.shape[1])
    return zip(*(each.split(rows) for each in (logits, *others)), strict=True)


class _ChunkedLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        ctx.save_for_backward(logits, targets)
        return torch.cat([_losses(*chunk) for chunk in _chunks(logits, targets)])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        result = torch.empty_like(ctx.saved_tensors[0])
        for logits, targets, scale, into in _chunks(*ctx.saved_tensors, grad, result):
            into.copy_(_gradient(logits, targets).mul_(scale))
        return result, None


def _gradient(logits: Tensor, targets: Tensor) -> Tensor:
    probabilities = logits.softmax(-1, dtype=torch.float32)
    return probabilities.scatter_(-1, targets, probabilities.gather(-1, targets) - 1)


class _FusedLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        from moe.kernels.step.loss import token_losses

        logits, targets = logits.contiguous(), targets.contiguous()
        losses, sums = token_losses(logits, targets)
        ctx.save_for_backward(logits, targets, sums)
        return losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        from moe.kernels.step.loss import overwrite_with_gradient

        logits, targets, sums = ctx.saved_tensors
        overwrite_with_gradient(logits, targets, sums, grad.contiguous())
        return logits.detach(), None
