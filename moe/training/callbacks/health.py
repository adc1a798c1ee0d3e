"""Routing health: its metrics, and the warning when routing collapses. All of it runs on the host, on logged steps."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from moe.config.schema import Config
from moe.routing.health import dead_share, load_entropy, max_violation
from moe.training.objective import StepTotals

log = logging.getLogger(__name__)

# A layer has collapsed when it uses less than this share of the experts beyond the k that it cannot avoid.
_COLLAPSED = 0.25
# For this many steps on end. A new router often crowds a few experts for a while, and recovers.
_PATIENCE = 150


class ExpertLoad(NamedTuple):
    layers: list[int]  # the blocks' numbers, from 0
    counts: list[list[int]]  # [L, E]


def routing_metrics(totals: StepTotals, biases: Tensor, layers: Sequence[int]) -> dict[str, float]:
    """Each measure's mean over the layers, and its value in each. `biases` is [L, E]."""
    measures = {
        "train/aux_loss": totals.aux_loss,
        "moe/max_violation": max_violation(totals.counts),
        "moe/dead_share": dead_share(totals.counts),
        "moe/load_entropy": load_entropy(totals.counts),
        "moe/router_confidence": totals.top_score,
        "moe/bias_range": biases.amax(-1) - biases.amin(-1),
    }
    metrics = {name: values.mean().item() for name, values in measures.items()}
    for name, values in measures.items():
        metrics |= {_of_layer(name, layer): value for layer, value in zip(layers, values.tolist(), strict=True)}
    return metrics


def _of_layer(name: str, layer: int) -> str:
    """wandb groups charts by what precedes the slash, so each measure gets a section."""
    return f"{name.partition('/')[2]}/layer_{layer}"


class CollapseWatch:
    """Warns once, when some layer has sent nearly all tokens to the same few experts for a long time."""

    def __init__(self, config: Config) -> None:
        self.config, self.warned = config, False
        self.since: dict[int, int] = {}  # collapsed layer -> the first step at which it was seen so

    def observe(self, step: int, metrics: dict[str, float]) -> None:
        config = self.config
        experts, k = config.moe.num_experts, config.topk.k
        reachable = min(experts, k * config.data.global_batch * config.data.seq_len)  # a small batch cannot use all
        if self.warned or reachable == k:
            return
        # The number of evenly loaded experts that would give the same entropy.
        used = {layer: experts ** metrics[_of_layer("moe/load_entropy", layer)] for layer in config.model.moe_layers}
        collapsed = [layer for layer, count in used.items() if count < k + _COLLAPSED * (reachable - k)]
        self.since = {layer: self.since.get(layer, step) for layer in collapsed}
        if lasting := [layer for layer, first in self.since.items() if step - first >= _PATIENCE]:
            self.warned, worst = True, min(lasting, key=used.__getitem__)
            log.warning(
                f"Routing has collapsed: since step {self.since[worst]}, layer {worst} in effect uses "
                f"{used[worst]:.0f} of its {experts} experts. {self._remedy()}"
            )

    def _remedy(self) -> str:
        balance = self.config.balance
        keys = [
            f"balance.{key} (now {value})" for key in ("bias_rate", "aux_coeff") if (value := getattr(balance, key))
        ]
        first = f"Raise {' or '.join(keys)}" if keys else "Balance it with balance=aux or balance=bias"
        return f"{first}, or lower optim.lr."
