"""The arithmetic of load balancing. Counts [..., E] are integers, which stay exact when summed."""

import torch
from torch import Tensor

from moe.registry import register_bias_rule, register_loss
from moe.routing.choice import TokenRouting


def aux_loss_sum(counts: Tensor, score_sums: Tensor) -> Tensor:
    """The aux loss times the number of tokens behind `score_sums` [..., E], so that parts of a batch add up."""
    load = counts / counts.sum(-1, keepdim=True).clamp(min=1)
    return counts.shape[-1] * (load * score_sums).sum(-1)


@register_loss("z_loss", capturable=True, summed_in="z_sums")
def z_loss(routing: TokenRouting) -> Tensor:
    return routing.logits.logsumexp(-1).square()


@register_bias_rule("sign")
def by_sign(bias: Tensor, counts: Tensor, rate: float) -> Tensor:
    """Up by `rate` for the experts below the mean load, and down for those above it."""
    return bias.add(torch.sign(counts.sum(-1, keepdim=True) - counts * counts.shape[-1]).float(), alpha=rate)
