"""Cross-entropy over contiguous logits [T, V]. The arithmetic is fp32, and each direction reads the logits once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe.kernels.support import cdiv

_COLUMNS = 4096


def token_losses(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The losses [T, 1], and what backward needs [T, 2]: each row's maximum, and its sum of exp(logit - maximum)."""
    tokens, vocabulary = logits.shape
    losses, sums = (logits.new_empty((tokens, width), dtype=torch.float32) for width in (1, 2))
    with torch.cuda.device_of(logits):
        _losses[(tokens,)](losses, sums, logits, targets, vocabulary, _COLUMNS, num_warps=8)
    return losses, sums


def overwrite_with_gradient(logits: Tensor, targets: Tensor, sums: Tensor, grad: Tensor) -> None:
    """Turns the logits into their gradient, given that of the losses [T, 1]."""
    tokens, vocabulary = logits.shape
    with torch.cuda.device_of(logits):
        _differentiate[(tokens * cdiv(vocabulary, _COLUMNS),)](logits, targets, sums, grad, vocabulary, _COLUMNS)


@triton.jit(do_not_specialize_on_alignment=["targets"])
def _losses(
    losses: tl.tensor, sums: tl.tensor, logits: tl.tensor, targets: tl.tensor, vocabulary: int, COLUMNS: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    row = logits + token * vocabulary
    peak, total = -3.0e38, 0.0  # finite, so that a tile of nothing but -inf adds 0 and not NaN
    for first in range(0, vocabulary, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        values = tl.load(row + columns, columns < vocabulary, other=float("-inf")).to(tl.float32)
        higher = tl.maximum(peak, tl.max(values, 0))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(values - higher), 0)
        peak = higher
    target = tl.load(targets + token)
    chosen = tl.load(row + target, (target >= 0) & (target < vocabulary), other=float("nan")).to(tl.float32)
    tl.store(losses + token, tl.log(total) + (peak - chosen))
    tl.store(sums + 2 * token, peak)
    tl.store(sums + 2 * token + 1, total)


@triton.jit(do_not_specialize_on_alignment=["targets", "grad"])
def _differentiate(
    logits: tl.tensor, targets: tl.tensor, sums: tl.tensor, grad: tl.tensor, vocabulary: int, COLUMNS: tl.constexpr
) -> None:
    across = tl.cdiv(vocabulary, COLUMNS)
    token = (tl.program_id(0) // across).to(tl.int64)
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    places = logits + token * vocabulary + columns
    values = tl.load(places, columns < vocabulary, other=float("-inf")).to(tl.float32)
    probabilities = tl.exp(values - tl.load(sums + 2 * token)) * (1 / tl.load(sums + 2 * token + 1))
    slopes = tl.where(columns == tl.load(targets + token).to(tl.int32), probabilities - 1, probabilities)
    tl.store(places, slopes * tl.load(grad + token), columns < vocabulary)
