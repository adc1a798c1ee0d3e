"""How the ranks are arranged. conf/config.yaml explains each key."""

import math
from dataclasses import dataclass, replace

from moe.config.limits import require_within_limits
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
    keep_unsharded: str = "auto"
    max_load: float | None = None
    chunks: int = 1
    cp: int = 1
    pp: int = 1
    pp_interleave: int = 1
    pp_layers: list[int] | None = None

    def __post_init__(self) -> None:
        require_within_limits("parallel", self)
        require_positive("parallel", self, "replicate", "ep", "chunks", "cp", "pp", "pp_interleave")
        require(
            self.pp > 1 or (self.pp_interleave == 1 and self.pp_layers is None),
            "parallel.pp_interleave and parallel.pp_layers divide a pipeline. Set parallel.pp above 1, or to do "
            "without one, parallel.pp_interleave=1 parallel.pp_layers=null.",
        )
        require(
            self.max_load is None or (1 <= self.max_load < math.inf and self.dispatcher != "all_to_all"),
            f"parallel.max_load={self.max_load} must be null, or 1 or more with parallel.dispatcher=all_gather.",
        )
        require_choice("parallel.dispatcher", self.dispatcher, ("all_to_all", "all_gather", "auto"))
        require_choice("parallel.keep_unsharded", self.keep_unsharded, ("none", "weights", "all", "auto"))
        require(
            self.chunks == 1 or self.keep_unsharded in ("all", "auto"),
            f"parallel.chunks={self.chunks} needs parallel.keep_unsharded=all, or FSDP2 would gather the experts and "
            "reduce their gradient for every chunk. Set that, or parallel.chunks=1.",
        )
        require_choice("parallel.collectives", self.collectives, ("auto", "gloo"))
        require(
            0 < self.timeout_seconds <= _LONGEST_TIMEOUT,
            f"parallel.timeout={self.timeout} must be a time from a second to a week, as HH:MM:SS or in whole seconds.",
        )

    @property
    def stages(self) -> int:
        return self.pp * self.pp_interleave

    @property
    def keeps_weights(self) -> bool:
        return self.keep_unsharded != "none"

    @property
    def keeps_gradients(self) -> bool:
        return self.keep_unsharded == "all"

    def plainest(self) -> "ParallelConfig":
        """With every `auto` that a plan would decide set to what needs the least memory."""
        keep = self.keep_unsharded.replace("auto", "none" if self.chunks == 1 else "all")
        dispatcher = self.dispatcher.replace("auto", "all_to_all" if self.max_load is None else "all_gather")
        return replace(self, keep_unsharded=keep, dispatcher=dispatcher)

    @property
    def timeout_seconds(self) -> int:
        return seconds_of(self.timeout) or 0


@dataclass(frozen=True)
class Layout:
    """`replicate` copies of the model, each sharded over `shard` ranks, among which every `ep` divide the experts.

    With a pipeline, that is so for each of `pp` runs of consecutive ranks. Every `cp` neighbours share their sequences.
    """

    replicate: int
    shard: int
    ep: int
    sharded: bool
    pp: int = 1
    cp: int = 1

    @property
    def data_ranks(self) -> int:
        """Those that divide the sequences of a batch."""
        return self.replicate * self.shard // self.cp

    def data_rank(self, rank: int) -> int:
        return rank // self.cp % self.data_ranks

    def __str__(self) -> str:
        if not self.sharded:
            return "one device"
        pipeline, context = f"pp {self.pp} x " * (self.pp > 1), f", cp {self.cp}" * (self.cp > 1)
        return f"{pipeline}replicate {self.replicate} x shard {self.shard}, ep {self.ep}{context}"


def divisors(number: int) -> list[int]:
    """In rising order."""
    low = [each for each in range(1, math.isqrt(max(number, 0)) + 1) if number % each == 0]
    return sorted({*low, *(number // each for each in low)})


def _dividing(parallel: ParallelConfig, world: int) -> str:
    """The overrides that keep as much of the pipeline, and of the division of sequences, as so many ranks can."""
    pp = math.gcd(parallel.pp, world)
    values = {"pp": pp, "cp": math.gcd(parallel.cp, world // pp)}
    if pp != parallel.pp:
        values |= {"pp_interleave": 1}
    changed = [f"parallel.{name}={value}" for name, value in values.items() if value != getattr(parallel, name)]
    return " ".join(changed + ["parallel.pp_layers=null"] * bool(pp != parallel.pp and parallel.pp_layers))


def arrange(parallel: ParallelConfig, devices: int, num_nodes: int, num_experts: int) -> Layout:
    world = devices * num_nodes
    ranks = f"trainer.devices={devices} x trainer.num_nodes={num_nodes}"
    require(
        world % (parallel.pp * parallel.cp) == 0,
        f"parallel.pp={parallel.pp} x parallel.cp={parallel.cp} does not divide the {world} rank(s) of {ranks}. "
        f"Add ranks, or set {_dividing(parallel, world)}. `moe plan --search` lists the layouts that work.",
    )
    if parallel.pp > 1:
        world, ranks = world // parallel.pp, f"{ranks} / parallel.pp={parallel.pp}"
    replicate = parallel.replicate or max(num_nodes // parallel.pp, 2)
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
    return Layout(replicate, shard, ep, parallel.fsdp or devices * num_nodes > 1, parallel.pp, parallel.cp)
