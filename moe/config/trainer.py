"""What describes the loop and what it records. conf/trainer/, conf/logger/ and conf/debug/ explain each key."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from moe.config.limits import require_within_limits
from moe.errors import require, require_choice, require_positive

# Lightning's words for the same things.
_PRECISIONS = {"32": "fp32", "32-true": "fp32", "bf16-mixed": "bf16"}
_ACCELERATORS = {"gpu": "cuda"}

# A product saves time in proportion to both its widths, and the cast of its input costs time in proportion to one.
FP8_MIN_WIDTH = 1024


def seconds_of(time: str | None) -> int | None:
    """Of HH:MM:SS, or of a bare number of seconds. None for anything else."""
    if not re.fullmatch(r"\d{1,9}(:[0-5]\d:[0-5]\d)?", text := time or ""):
        return None
    return sum(int(part) * 60**place for place, part in enumerate(reversed(text.split(":"))))


@dataclass(kw_only=True)
class TrainerConfig:
    max_steps: int
    max_time: str | None = None
    accelerator: str
    devices: int
    num_nodes: int
    precision: str
    log_every: int
    val_every: int | None
    checkpoint: str = "full"
    checkpoint_every: int | None
    keep_checkpoints: int | None
    keep_best: bool = False
    peak_tflops: float | None = None
    check_memory: bool = True
    grad_precision: str = "fp32"
    fp8_min_width: int = FP8_MIN_WIDTH
    fp8_attention_projections: bool = False
    cuda_graph: bool | str = "auto"

    def __post_init__(self) -> None:
        require_within_limits("trainer", self)
        self.precision = _PRECISIONS.get(self.precision, self.precision)
        self.accelerator = _ACCELERATORS.get(self.accelerator, self.accelerator)
        require_choice("trainer.precision", self.precision, ("auto", "fp32", "bf16", "fp8"))
        require_choice("trainer.grad_precision", self.grad_precision, ("auto", "fp32", "bf16"))
        require_choice("trainer.accelerator", self.accelerator, ("auto", "cpu", "cuda", "gpu", "npu"))
        require_choice("trainer.checkpoint", self.checkpoint, ("full", "weights", "none"))
        require(
            not (self.keep_best and self.checkpoint == "none"),
            "trainer.keep_best=true has nothing to keep with trainer.checkpoint=none. Use trainer.checkpoint=weights.",
        )
        if not isinstance(self.cuda_graph, bool):
            require(self.cuda_graph == "auto", f"trainer.cuda_graph={self.cuda_graph} must be auto, true or false.")
        require_positive("trainer", self, "max_steps", "devices", "num_nodes", "peak_tflops", "fp8_min_width")
        require_positive("trainer", self, "log_every", "val_every", "checkpoint_every", "keep_checkpoints")
        require(
            self.max_time is None or self.max_seconds,
            f"trainer.max_time={self.max_time} must be a time above 0 as HH:MM:SS, such as 36:00:00.",
        )

    @property
    def world_size(self) -> int:
        return self.devices * self.num_nodes

    @property
    def computes_in_bf16(self) -> bool:
        """As an FP8 run does, in all but some of its products."""
        return self.precision in ("bf16", "fp8")

    @property
    def max_seconds(self) -> int | None:
        return seconds_of(self.max_time)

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
    name: Any  # str | list[str], a union that OmegaConf's schemas cannot hold
    project: str | None = None
    entity: str | None = None
    run_name: str | None = None
    tags: list[str] = field(default_factory=list)
    notes: str | None = None

    def __post_init__(self) -> None:
        for name in self.names:
            require_choice("logger.name", name, ("wandb", "csv", "tensorboard", "none"))

    @property
    def names(self) -> list[str]:
        """Where the rows go besides metrics.jsonl."""
        given = self.name if isinstance(self.name, list) else [self.name]
        return [name for name in dict.fromkeys(map(str, given)) if name != "none"]


@dataclass(kw_only=True)
class DebugConfig:
    profile_steps: int | None = None
    profile_after: int = 5
    detect_anomaly: bool = False

    def __post_init__(self) -> None:
        require_positive("debug", self, "profile_steps", "profile_after")
