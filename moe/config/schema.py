"""The whole configuration of a run, and the checks that span its groups. conf/ explains each key."""

from dataclasses import dataclass, replace

from moe.config.data import DataConfig
from moe.config.layer import check_routing
from moe.config.layout import Layout, ParallelConfig, arrange
from moe.config.model import Architecture
from moe.config.optim import OptimConfig
from moe.errors import require, require_choice, require_non_negative, require_positive

SCOPES = ("micro_batch", "sequence", "global")
LIGHTNING_PRECISIONS = {"32": "fp32", "32-true": "fp32", "bf16-mixed": "bf16"}
# Keys that a stored config may lack, with what its run did without them.
IMPLIED = {"trainer.grad_precision": "fp32", "trainer.cuda_graph": False}


@dataclass(kw_only=True)
class BalanceConfig:
    aux_coeff: float = 0.0
    scope: str = "global"
    global_counts: str = "exact"
    z_coeff: float = 0.0
    bias_rate: float = 0.0

    def __post_init__(self) -> None:
        require_non_negative("balance", self, "aux_coeff", "z_coeff", "bias_rate")
        require_choice("balance.scope", self.scope, SCOPES)
        require_choice("balance.global_counts", self.global_counts, ("exact", "running"))

    @property
    def needs_global_counts(self) -> bool:
        return self.scope == "global" and self.aux_coeff > 0


@dataclass(kw_only=True)
class TrainerConfig:
    max_steps: int
    accelerator: str
    devices: int
    num_nodes: int
    precision: str
    log_every: int
    val_every: int | None
    checkpoint_every: int | None
    keep_checkpoints: int | None
    peak_tflops: float | None = None
    grad_precision: str = "fp32"
    cuda_graph: bool = False

    def __post_init__(self) -> None:
        self.precision = LIGHTNING_PRECISIONS.get(self.precision, self.precision)
        require_choice("trainer.precision", self.precision, ("auto", "fp32", "bf16"))
        require_choice("trainer.grad_precision", self.grad_precision, ("fp32", "bf16"))
        require_choice("trainer.accelerator", self.accelerator, ("auto", "cpu", "cuda", "npu"))
        require_positive("trainer", self, "max_steps", "devices", "num_nodes", "peak_tflops")
        require_positive("trainer", self, "log_every", "val_every", "checkpoint_every", "keep_checkpoints")

    @property
    def world_size(self) -> int:
        return self.devices * self.num_nodes

    def on(self, accelerator: str) -> "TrainerConfig":
        """With that accelerator, and the precision that `auto` means there."""
        automatic = "fp32" if accelerator == "cpu" else "bf16"
        return replace(
            self, accelerator=accelerator, precision=automatic if self.precision == "auto" else self.precision
        )

    def is_due(self, step: int, every: int | None) -> bool:
        return step == self.max_steps or (every is not None and step % every == 0)


@dataclass(kw_only=True)
class LoggerConfig:
    name: str
    project: str | None = None
    entity: str | None = None
    run_name: str | None = None

    def __post_init__(self) -> None:
        require_choice("logger.name", self.name, ("wandb", "csv", "tensorboard", "none"))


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

    def __post_init__(self) -> None:
        require(0 <= self.seed < 2**63, f"seed={self.seed} must be from 0 to 2^63 - 1.")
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

    @property
    def layout(self) -> Layout:
        return arrange(self.parallel, self.trainer.devices, self.trainer.num_nodes, self.moe.num_experts)

    @property
    def micro_batch(self) -> int:
        return self.data.micro_batch or self.data.global_batch // self.trainer.world_size
