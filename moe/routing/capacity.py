"""Limiting the slots that one expert takes from one micro-batch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from moe.config.layer import MoEConfig
from moe.experts.permutation import sort_slots


def expert_capacity(tokens: int, k: int, config: MoEConfig) -> int | None:
    """`capacity_factor` times an even share, rounded up. None is no limit."""
    if config.capacity_factor is None:
        return None
    # The small term keeps 1.1 * 10, which is 11.000000000000002, from rounding up to 12.
    return min(tokens, math.ceil(config.capacity_factor * tokens * k / config.num_experts - 1e-9))


def over_capacity(expert_ids: Tensor, weights: Tensor, capacity: int, config: MoEConfig) -> Tensor:
    """[T, K]: true at the slots to drop. An expert keeps its highest weights, or its earliest tokens, as do ties."""
    ids = expert_ids.flatten()
    if config.drop_by == "score":
        queue = weights.detach().flatten().argsort(descending=True, stable=True)
    else:
        queue = torch.arange(len(ids), device=ids.device)
    queued = ids[queue]
    order = sort_slots(queued[:, None], config.num_experts)
    place = order.rows - F.pad(order.ends, (1, 0))[queued][:, None]  # among its own expert's slots
    late = (order.live & (place >= capacity)).flatten()
    return torch.empty_like(late).scatter(0, queue, late).view_as(expert_ids)
