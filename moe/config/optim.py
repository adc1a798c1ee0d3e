"""What describes the optimizer. conf/optim/ explains each key."""

from dataclasses import dataclass

from moe.errors import require, require_choice, require_non_negative, require_positive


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
    momentum: float = 0.95
    newton_schulz_steps: int = 5
    update_rms: float = 0.2

    def __post_init__(self) -> None:
        require_choice("optim.name", self.name, ("adamw", "muon"))
        require_positive("optim", self, "eps", "clip_norm", "decay_steps", "newton_schulz_steps", "update_rms")
        require_non_negative("optim", self, "lr", "weight_decay", "warmup_steps")
        require(0 <= self.min_lr_ratio <= 1, f"optim.min_lr_ratio={self.min_lr_ratio} must be from 0 to 1.")
        require(0 <= self.momentum < 1, f"optim.momentum={self.momentum} must be at least 0 and below 1.")
        require(
            len(self.betas) == 2 and all(0 <= beta < 1 for beta in self.betas),
            f"optim.betas={self.betas} must be two numbers, each at least 0 and below 1.",
        )
