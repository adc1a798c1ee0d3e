"""The arithmetic of load balancing. Every function takes counts [..., E] as integers, which stay exact when summed."""

import torch
from torch import Tensor


def aux_loss_sum(counts: Tensor, score_sums: Tensor) -> Tensor:
    """The aux loss times the number of tokens behind `score_sums` [..., E], so that parts of a batch add up."""
    load = counts / counts.sum(-1, keepdim=True).clamp(min=1)
    return counts.shape[-1] * (load * score_sums).sum(-1)


def bias_direction(counts: Tensor) -> Tensor:
    """+1 for experts below the mean load, -1 above it, 0 at it."""
    return torch.sign(counts.sum(-1, keepdim=True) - counts * counts.shape[-1]).float()
