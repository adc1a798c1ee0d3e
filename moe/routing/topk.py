"""Plain and group-limited top-k."""

import torch
from torch import Tensor

from moe.config.layer import TopKConfig
from moe.registry import register_selection


@register_selection("topk", capturable=True)
def select_experts(scores: Tensor, config: TopKConfig) -> Tensor:
    """fp32 scores [T, E] -> expert ids [T, K], best first."""
    if config.limits_groups:
        grouped = scores.unflatten(-1, (config.groups, -1))  # [T, groups, E / groups]
        group_scores = grouped.topk(config.group_score_top).values.sum(-1)
        kept = _best(group_scores, config.keep_groups)
        excluded = torch.ones_like(group_scores, dtype=torch.bool).scatter(-1, kept, False)
        # Not 0: biased scores and logits can be negative.
        scores = grouped.masked_fill(excluded[..., None], -torch.inf).flatten(-2)
    return _best(scores, config.k)


def _best(scores: Tensor, k: int) -> Tensor:
    """Indices of the k largest, the lower index winning a tie.

    `torch.topk` promises nothing about ties, and a recomputed pass or another device must choose the same experts. So
    the keys are made unique: the float's bits, arranged to sort as the floats do, with the index beneath them.
    """
    size = scores.shape[-1]
    bits = scores.view(torch.int32)
    ordered = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    return (ordered.long() * size - torch.arange(size, device=scores.device)).topk(k).indices
