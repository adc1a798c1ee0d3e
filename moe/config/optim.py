"""What describes the optimizer. conf/optim/ explains each key."""

import math
from dataclasses import dataclass, field

from moe.config.limits import require_within_limits
from moe.errors import require, require_choice, require_non_negative, require_positive
from moe.registry import OPTIMIZERS, SCHEDULES

# What a parameter is for. The modules declare it.
ROLES = ("embedding", "attention", "norm", "dense_mlp", "router", "experts", "shared_experts", "head")


@dataclass(kw_only=True)
class OptimConfig:
    name: str
    lr: float
    betas: list[float]
    eps: float
    weight_decay: float
    clip_norm: float | None
    warmup_steps: int
    decay_steps: int | None
    min_lr_ratio: float
    schedule: str = "cosine"
    cooldown_steps: int | None = None
    lr_scale: dict[str, float] = field(default_factory=dict)
    freeze: list[str] = field(default_factory=list)
    momentum: float = 0.95
    newton_schulz_steps: int = 5
    update_rms: float = 0.2

    def __post_init__(self) -> None:
        require_within_limits("optim", self)
        OPTIMIZERS.require(self.name)
        SCHEDULES.require(self.schedule)
        require_positive("optim", self, "cooldown_steps")
        require(
            self.cooldown_steps is None or self.schedule == "wsd" or self.schedule not in SCHEDULES.built_in,
            f"optim.cooldown_steps={self.cooldown_steps} has no effect on optim.schedule={self.schedule}. "
            "Remove it, or set optim.schedule=wsd.",
        )
        for role in self.freeze:
            require_choice("optim.freeze", role, ROLES)
        for role, scale in self.lr_scale.items():
            require_choice("optim.lr_scale", role, ROLES)
            require(0 <= scale < math.inf, f"optim.lr_scale.{role}={scale} must be a finite number, 0 or more.")
        require_positive("optim", self, "eps", "clip_norm", "decay_steps", "newton_schulz_steps", "update_rms")
        require_non_negative("optim", self, "lr", "weight_decay", "warmup_steps")
        require(0 <= self.min_lr_ratio <= 1, f"optim.min_lr_ratio={self.min_lr_ratio} must be from 0 to 1.")
        require(0 <= self.momentum < 1, f"optim.momentum={self.momentum} must be at least 0 and below 1.")
        require(
            len(self.betas) == 2 and all(0 <= beta < 1 for beta in self.betas),
            f"optim.betas={self.betas} must be two numbers, each at least 0 and below 1.",
        )
