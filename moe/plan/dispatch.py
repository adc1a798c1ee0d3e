"""How much of a micro-batch moves among the ranks, if the router spreads tokens evenly and at random."""

import functools
import math
from dataclasses import asdict
from typing import Any

import torch

from moe.config.layer import TopKConfig
from moe.config.schema import Config
from moe.parallel.dispatch import slot_bound
from moe.registry import SELECTIONS
from moe.routing.capacity import expert_capacity

_SAMPLES = 2048
_WIDELY = 0.6  # of its group's ranks: if a token visits that many, sending it to all adds at most two thirds


def micro_tokens(config: Config) -> int:
    return config.micro_batch * config.own_length


def attention_widths(config: Config) -> tuple[int, int, int, int]:
    """Of a token's query, key, value and output, with the heads that context parallelism repeats."""
    model = config.model
    key_heads, value_size = math.lcm(model.num_kv_heads, config.parallel.cp), model.value_dim or model.head_size
    return model.heads * model.head_size, key_heads * model.head_size, key_heads * value_size, model.heads * value_size


def rows_per_peer(config: Config) -> float:
    """Of one micro-batch and layer: the rows that a rank sends to each rank of its group, itself included."""
    tokens = micro_tokens(config)
    if config.layout.ep == 1 or config.parallel.dispatcher == "all_gather":
        return tokens
    if (capacity := _padded_capacity(config)) is not None:
        return min(tokens, config.moe.num_experts // config.layout.ep * capacity)
    return tokens * _chance_of_a_visit(config.moe.num_experts, config.layout.ep, **asdict(config.topk))


def all_gather_pays(config: Config) -> bool:
    """It spares a GPU a wait in every layer, for traffic that costs little only within a node."""
    ep, trainer = config.layout.ep, config.trainer
    if ep == 1 or trainer.accelerator != "cuda" or trainer.devices % ep or config.moe.pad_to_capacity:
        return False
    return _chance_of_a_visit(config.moe.num_experts, ep, **asdict(config.topk)) >= _WIDELY


def expert_rows(config: Config) -> int:
    """Of one micro-batch and layer: the rows of the buffers in which a rank's experts compute, sentinels included."""
    senders = config.layout.ep if config.parallel.dispatcher == "all_gather" else 1
    slots = senders * micro_tokens(config) * config.topk.k
    if (capacity := _padded_capacity(config)) is not None:
        return min(slots, config.moe.num_experts * capacity)
    return (
        slots if config.parallel.max_load is None else slot_bound(slots // senders, senders, config.parallel.max_load)
    )


def _padded_capacity(config: Config) -> int | None:
    return expert_capacity(micro_tokens(config), config.topk.k, config.moe) if config.moe.pad_to_capacity else None


@functools.cache
def _chance_of_a_visit(num_experts: int, ep: int, **topk: Any) -> float:
    """That a token chooses any of one rank's experts. Sampled, since a limit on groups leaves no closed form."""
    scores = torch.rand(_SAMPLES, num_experts, generator=torch.Generator().manual_seed(0))
    owners = SELECTIONS[topk["selection"]].function(scores, TopKConfig(**topk)) // (num_experts // ep)
    return torch.zeros(_SAMPLES, ep).scatter(1, owners, 1).mean().item()
