"""How evenly the experts are used. Every function takes integer counts [..., E] and reduces the last axis."""

import math

import torch
from torch import Tensor


def max_violation(counts: Tensor) -> Tensor:
    """`max load / mean load - 1`."""
    total = counts.sum(-1)
    return (counts.amax(-1) * counts.shape[-1] - total) / total.clamp(min=1)


def dead_share(counts: Tensor) -> Tensor:
    """The share of experts that no token chose."""
    return (counts == 0).float().mean(-1)


def load_entropy(counts: Tensor) -> Tensor:
    """Divided by its largest value, so that 1 is an even load."""
    experts = counts.shape[-1]
    entropy = torch.special.entr(counts / counts.sum(-1, keepdim=True).clamp(min=1)).sum(-1)
    return entropy / math.log(experts) if experts > 1 else torch.ones_like(entropy)
