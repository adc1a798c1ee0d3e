"""The histogram of quantile balancing, in one pass over the scores. `moe.routing.quantile` has the arithmetic."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe.kernels.router.selection import next_best, token_layout


def add_thresholds(histogram: Tensor, scores: Tensor, bias: Tensor, mask: Tensor, k: int) -> None:
    """Counts the tokens of fp32 `scores` [T, E] that are true in `mask` [T] into a contiguous `histogram` [E, bins]."""
    tokens, num_experts = scores.shape
    _, places, warps = token_layout(num_experts)
    with torch.cuda.device_of(scores):
        # Without fused multiply-adds, every threshold lands in the same bin as in plain PyTorch.
        _count_thresholds[(tokens,)](
            histogram, scores.contiguous(), bias.contiguous(), mask.contiguous(), num_experts, k,
            histogram.shape[1], places, num_warps=warps, enable_fp_fusion=False,
        )  # fmt: skip


@triton.jit(do_not_specialize=["k"], do_not_specialize_on_alignment=["mask"])
def _count_thresholds(
    histogram: tl.tensor,
    scores: tl.tensor,
    bias: tl.tensor,
    mask: tl.tensor,
    num_experts: int,
    k: int,
    BINS: tl.constexpr,
    PLACES: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    experts = tl.arange(0, PLACES)
    exists = experts < num_experts
    biases = tl.load(bias + experts, exists, other=0.0)
    biased = tl.load(scores + token * num_experts + experts, exists, other=0.0) + biases
    thresholds = (next_best(biased, experts, exists, k) - biased) + biases

    low = tl.min(tl.where(exists, biases, float("inf")), 0) - 1.0
    width = tl.max(tl.where(exists, biases, float("-inf")), 0) + 1.0 - low
    places = tl.div_rn(thresholds - low, width) * BINS
    bins = tl.where(places > 0.0, tl.minimum(places, BINS - 1.0), 0.0).to(tl.int32)  # NaN too stays inside
    tl.atomic_add(histogram + experts * BINS + bins, 1, exists & (tl.load(mask + token) != 0), sem="relaxed")
