"""The whole configuration of a run, and the checks that span its groups. conf/ explains each key."""

import math
from dataclasses import dataclass, field
from typing import Any

from moe.config.balance import BalanceConfig
from moe.config.data import DataConfig
from moe.config.layer import check_routing
from moe.config.layout import Layout, ParallelConfig, arrange
from moe.config.lora import LoraConfig
from moe.config.model import Architecture
from moe.config.optim import OptimConfig
from moe.config.trainer import DebugConfig, LoggerConfig, TrainerConfig
from moe.errors import require


@dataclass(kw_only=True)
class Config(Architecture):
    seed: int
    resume: str | None
    init_from: str | None
    balance: BalanceConfig
    parallel: ParallelConfig
    data: DataConfig
    optim: OptimConfig
    trainer: TrainerConfig
    logger: LoggerConfig
    lora: LoraConfig = field(default_factory=LoraConfig)
    debug: DebugConfig = field(default_factory=DebugConfig)
    plugins: list[str] = field(default_factory=list)
    callbacks: dict[str, Any] = field(default_factory=dict)  # a name -> its `_target_` and arguments, or None

    def __post_init__(self) -> None:
        require(0 <= self.seed < 2**63, f"seed={self.seed} must be from 0 to 2^63 - 1.")
        for name, callback in self.callbacks.items():
            require(
                callback is None or (isinstance(callback, dict) and isinstance(callback.get("_target_"), str)),
                f"callbacks.{name} names no class. Add +callbacks.{name}._target_=MODULE.CLASS.",
            )
        require(
            self.model.dense_layers < self.model.layers or self.model.dense or self.init_from is not None,
            f"model.dense_layers={self.model.dense_layers} leaves no MoE layer among model.layers={self.model.layers}. "
            "Lower model.dense_layers, or ask for a dense model with model.dense=true.",
        )
        require(
            self.trainer.precision != "fp8" or self.lora.rank is None,
            f"trainer.precision=fp8 does not work with lora.rank={self.lora.rank}: adapters have no FP8 products. "
            "Set trainer.precision=bf16.",
        )
        check_routing(self.moe.num_experts, self.router, self.topk)
        world, batch = self.layout.data_ranks, self.data.global_batch
        require(
            batch % world == 0,
            f"data.global_batch={batch} does not divide among {world} ranks. Choose a multiple of {world}.",
        )
        require(
            batch % (world * self.micro_batch) == 0,
            f"data.micro_batch={self.micro_batch} does not divide the {batch // world} sequences that "
            f"data.global_batch={batch} gives each of {world} rank(s). Choose a divisor.",
        )
        if self.parallel.pp > 1:
            self._check_pipeline()
        if self.parallel.cp > 1:
            self._check_context()

    def _check_pipeline(self) -> None:
        parallel, layers, count = self.parallel, self.model.layers, self.micro_batches
        stages = f"parallel.pp={parallel.pp} x parallel.pp_interleave={parallel.pp_interleave}"
        require(
            parallel.stages <= layers,
            f"{stages} makes {parallel.stages} stages, and each needs one of model.layers={layers}. Lower either.",
        )
        sizes = parallel.pp_layers
        require(
            sizes is None or (len(sizes) == parallel.stages and min(sizes) > 0 and sum(sizes) == layers),
            f"parallel.pp_layers={sizes} must give each of the {parallel.stages} stages of {stages} at least one "
            f"block, and add up to model.layers={layers}. parallel.pp_layers=null divides them by cost.",
        )
        enough, batch = math.ceil(count / parallel.pp) * parallel.pp, self.data.global_batch
        require(
            count >= parallel.pp and (parallel.pp_interleave == 1 or count == enough),
            f"{stages} needs {'at least' if parallel.pp_interleave == 1 else 'a multiple of'} {parallel.pp} "
            f"micro-batches, and data.global_batch={batch} makes {count} of {self.micro_batch} "
            f"sequence(s). Lower data.micro_batch, or set data.global_batch={batch // count * enough}.",
        )

    def _check_context(self) -> None:
        cp, length, heads = self.parallel.cp, self.data.seq_len, self.model.heads
        require(
            heads % cp == 0 and length % cp == 0,
            f"parallel.cp={cp} must divide both model.heads={heads} and data.seq_len={length}. "
            f"parallel.cp={math.gcd(cp, heads, length)} would do.",
        )
        require(
            self.own_length >= self.model.mtp_depth,
            f"parallel.cp={cp} leaves a rank fewer tokens of data.seq_len={length} than model.mtp_depth looks ahead. "
            "Lower parallel.cp.",
        )
        require(
            self.moe.capacity_factor is None,
            f"parallel.cp={cp} does not work with moe.capacity_factor={self.moe.capacity_factor}, since each part of a "
            "sequence would fill the experts by itself. Set moe.capacity_factor=null, or parallel.cp=1.",
        )

    def trains(self, role: str) -> bool:
        """Whether the weights of that role train themselves, and not through adapters."""
        return role not in self.optim.freeze and (self.lora.rank is None or role in self.lora.unfreeze)

    @property
    def layout(self) -> Layout:
        return arrange(self.parallel, self.trainer.devices, self.trainer.num_nodes, self.moe.num_experts)

    @property
    def micro_batch(self) -> int:
        """Sequences in one pass."""
        return self.data.micro_batch or (
            1 if self.parallel.pp > 1 else self.data.global_batch // self.layout.data_ranks
        )

    @property
    def micro_batches(self) -> int:
        """That each rank runs in a step."""
        return self.data.global_batch // self.layout.data_ranks // self.micro_batch

    @property
    def own_length(self) -> int:
        """The tokens of a sequence that one rank holds."""
        return self.data.seq_len // self.parallel.cp
