"""The whole configuration of a run, and the checks that span its groups. conf/ explains each key."""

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
        check_routing(self.moe.num_experts, self.router, self.topk)
        world, batch = self.layout.replicate * self.layout.shard, self.data.global_batch
        require(
            batch % world == 0,
            f"data.global_batch={batch} does not divide among {world} ranks. Choose a multiple of {world}.",
        )
        require(
            batch % (world * self.micro_batch) == 0,
            f"data.micro_batch={self.micro_batch} does not divide the {batch // world} sequences that "
            f"data.global_batch={batch} gives each of {world} rank(s). Choose a divisor.",
        )

    def trains(self, role: str) -> bool:
        """Whether the weights of that role train themselves, and not through adapters."""
        return role not in self.optim.freeze and (self.lora.rank is None or role in self.lora.unfreeze)

    @property
    def layout(self) -> Layout:
        return arrange(self.parallel, self.trainer.devices, self.trainer.num_nodes, self.moe.num_experts)

    @property
    def micro_batch(self) -> int:
        return self.data.micro_batch or self.data.global_batch // self.trainer.world_size
