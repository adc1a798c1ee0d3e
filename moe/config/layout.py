"""How the ranks are arranged. conf/config.yaml explains each key."""

import math
from dataclasses import dataclass

from moe.config.trainer import seconds_of
from moe.errors import require, require_choice, require_positive

_LONGEST_TIMEOUT = 7 * 24 * 3600


@dataclass(kw_only=True)
class ParallelConfig:
    fsdp: bool
    replicate: int | None
    ep: int | None
    dispatcher: str
    prefetch: bool
    collectives: str
    timeout: str = "00:30:00"
    keep_unsharded: str = "none"
    max_load: float | None = None

    def __post_init__(self) -> None:
        require_positive("parallel", self, "replicate", "ep")
        require(
            self.max_load is None or (1 <= self.max_load < math.inf and self.dispatcher == "all_gather"),
            f"parallel.max_load={self.max_load} must be null, or 1 or more with parallel.dispatcher=all_gather.",
        )
        require_choice("parallel.dispatcher", self.dispatcher, ("all_to_all", "all_gather"))
        require_choice("parallel.keep_unsharded", self.keep_unsharded, ("none", "weights", "all", "auto"))
        require_choice("parallel.collectives", self.collectives, ("auto", "gloo"))
        require(
            0 < self.timeout_seconds <= _LONGEST_TIMEOUT,
            f"parallel.timeout={self.timeout} must be a time from a second to a week, as HH:MM:SS or in whole seconds.",
        )

    @property
    def keeps_weights(self) -> bool:
        return self.keep_unsharded != "none"

    @property
    def keeps_gradients(self) -> bool:
        """An `auto` that no plan has decided is that of `moe verify`, whose model has room for everything."""
        return self.keep_unsharded in ("all", "auto")

    @property
    def timeout_seconds(self) -> int:
        return seconds_of(self.timeout) or 0


@dataclass(frozen=True)
class Layout:
    """`replicate` copies of the model, each sharded over `shard` ranks, among which every `ep` divide the experts."""

    replicate: int
    shard: int
    ep: int
    sharded: bool

    def __str__(self) -> str:
        if not self.sharded:
            return "one device"
        return f"replicate {self.replicate} x shard {self.shard}, ep {self.ep}"


def arrange(parallel: ParallelConfig, devices: int, num_nodes: int, num_experts: int) -> Layout:
    world = devices * num_nodes
    ranks = f"trainer.devices={devices} x trainer.num_nodes={num_nodes}"
    replicate = parallel.replicate or max(num_nodes, 2)
    require(
        world % replicate == 0,
        f"parallel.replicate={replicate} does not divide the {world} rank(s) of {ranks}. Change either.",
    )
    shard = world // replicate
    ep = parallel.ep or shard
    require(
        shard % ep == 0,
        f"parallel.ep={ep} does not divide the {shard} rank(s) of one copy of the model "
        f"({ranks} / parallel.replicate={replicate}). Change parallel.ep or trainer.devices.",
    )
    require(
        num_experts % ep == 0,
        f"parallel.ep={ep} does not divide moe.num_experts={num_experts}. Set parallel.ep to a divisor.",
    )
    return Layout(replicate, shard, ep, sharded=parallel.fsdp or world > 1)
