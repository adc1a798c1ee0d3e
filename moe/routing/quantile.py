"""Quantile balancing: each expert's bias goes to where it would have won exactly its share of the last step's slots.

An expert takes a token if its bias is above the token's (k+1)-th best biased score less the expert's own score. The
k/E quantile of that threshold is read from a histogram, whose integers add up alike over any micro-batches and ranks.
"""

import torch
from torch import Tensor

from moe.errors import require
from moe.registry import register_bias_rule
from moe.routing.choice import ScoredTokens

BINS = 1000


def _span(bias: Tensor) -> tuple[Tensor, Tensor]:
    """Where the bins begin, and their whole width. It holds every threshold of scores between 0 and 1."""
    low = bias.min() - 1
    return low, bias.max() + 1 - low


def threshold_histogram(tokens: ScoredTokens) -> Tensor:
    """int32 [E, BINS]. A threshold beyond the bins counts in the nearest one."""
    scores, bias, real, topk = tokens.scores, tokens.bias, tokens.mask, tokens.topk
    num_experts = len(bias)
    for key, fits in (
        (f"topk.keep_groups={topk.keep_groups} of topk.groups={topk.groups}", not topk.limits_groups),
        (f"topk.selection={topk.selection}", topk.selection == "topk"),
        (f"topk.k={topk.k} of moe.num_experts={num_experts}", topk.k < num_experts),
    ):
        require(
            fits,
            f"balance.bias_rule=quantile does not work with {key}: it needs each token to take its k best of all the "
            "experts, and to leave one. Use balance=bias, or topk=plain with the built-in selection.",
        )
    histogram = scores.new_zeros((num_experts, BINS), dtype=torch.int32)
    if tokens.kernels.serves(scores):
        from moe.kernels.router.thresholds import add_thresholds

        add_thresholds(histogram, scores, bias, real, topk.k)
        return histogram
    biased, (low, width) = scores + bias, _span(bias)
    # In this order, so that the thresholds of all the tokens that an expert only just missed are exactly its bias.
    thresholds = (biased.topk(topk.k + 1).values[:, -1:] - biased) + bias
    bins = ((thresholds - low) / width * BINS).nan_to_num().clamp(0, BINS - 1).long()
    return histogram.scatter_add_(1, bins.T, real.int().expand(num_experts, -1))


@register_bias_rule("quantile", statistic=threshold_histogram, capturable=True)
def by_quantile(bias: Tensor, counts: Tensor, rate: float, histogram: Tensor) -> Tensor:
    """Goes `rate` of the way. The quantile is interpolated within its bin, and the mean over experts is taken off."""
    # Every count is times E, so that the mean load is the integer `slots`.
    slots, sizes = counts.sum(), histogram.long() * len(bias)
    ends = sizes.cumsum(1)
    index = (ends < slots).sum(1, keepdim=True)
    size = sizes.gather(1, index)
    place = index + (slots - ends.gather(1, index) + size) / size
    low, width = _span(bias)
    quantiles = low + place[:, 0] / BINS * width
    return torch.where(slots > 0, bias.lerp(quantiles - quantiles.mean(), rate), bias)
