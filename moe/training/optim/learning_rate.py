"""A run's learning rate at each step, and how it carries on from a checkpoint."""

import logging
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR

from moe.config.optim import OptimConfig
from moe.config.schema import Config
from moe.errors import require
from moe.registry import SCHEDULES
from moe.runs.checkpoint import Progress
from moe.training.optim.schedules import cooldown_start, progress

log = logging.getLogger(__name__)

_COOLDOWN_SHARE = 0.2  # of the steps, unless optim.cooldown_steps says otherwise
_JUMP = 0.05  # a resume that changes the rate by more than this share of it gets a warning
_SHAPE = ("schedule", "warmup_steps", "decay_steps", "cooldown_steps", "min_lr_ratio")


@dataclass(frozen=True)
class LearningRate:
    optim: OptimConfig  # with its lengths filled in
    last_step: int
    branch: tuple[int, float] | None = None  # the step and the share from which a cooldown falls in a straight line

    @staticmethod
    def of(config: Config) -> "LearningRate":
        rate = LearningRate(_with_lengths(config.optim, config.trainer.max_steps), config.trainer.max_steps)
        rate(rate.last_step)  # a plug-in that falls below 0 is refused now, and not at the end of the run
        return rate

    def __call__(self, step: int) -> float:
        """Before any role's scale. Steps count from 1."""
        return self.optim.lr * self.share(step)

    def share(self, step: int) -> float:
        optim = self.optim
        if self.branch is not None:
            start, first = self.branch
            return first + (min(first, optim.min_lr_ratio) - first) * progress(step, start, optim.decay_steps or 0)
        if step <= optim.warmup_steps:
            return step / optim.warmup_steps
        share = float(SCHEDULES[optim.schedule].function(step, optim))
        require(
            0 <= share < math.inf, f"optim.schedule={optim.schedule} gave {share} at step {step}, which is no rate."
        )
        return share

    def scheduler(self, optimizer: torch.optim.Optimizer, done: int) -> LambdaLR:
        """Set for the step after `done`."""
        return LambdaLR(optimizer, lambda taken: self.share(min(done + taken + 1, self.last_step)))

    def state(self, step: int) -> dict[str, Any]:
        """What a checkpoint of that step keeps, so that a resume needs no plug-in that it has left behind."""
        return {"share": self.share(step), "branch": self.branch, "shape": self._shape}

    def continuing(self, stored: Progress) -> "LearningRate":
        """A cooldown that is due at the checkpoint starts from the rate that it has. Any other jump is announced."""
        step, optim, then = stored.step, self.optim, stored.schedule or _implied_state(stored)
        if then["shape"] == self._shape:
            return replace(self, branch=then["branch"] and tuple(then["branch"]))
        old = stored.config["optim"]["lr"] * then["share"]
        if math.isclose(old, self(step), rel_tol=1e-9) or step == self.last_step:
            return self
        if optim.schedule == "wsd" and optim.lr and cooldown_start(optim) <= step < (optim.decay_steps or 0):
            log.info(f"Cooling down from the checkpoint's learning rate of {old:.3g}.")
            return replace(self, branch=(step, old / optim.lr))
        if not any(math.isclose(old, self(each), rel_tol=_JUMP) for each in (step, step + 1)):
            log.warning(
                f"The learning rate jumps from {old:.3g} at step {step} to {self(step + 1):.3g}, since the schedule "
                "has changed. To cool down from here without a jump, set optim.schedule=wsd "
                f"optim.cooldown_steps={max(1, (optim.decay_steps or 0) - step)}. To keep the old schedule, repeat "
                f"its keys, with optim.decay_steps={then['shape']['decay_steps']}."
            )
        return self

    @property
    def _shape(self) -> dict[str, Any]:
        return {key: getattr(self.optim, key) for key in _SHAPE}


def _with_lengths(optim: OptimConfig, max_steps: int) -> OptimConfig:
    filled = replace(optim, decay_steps=optim.decay_steps or max_steps)
    # Set afterwards, since the checks refuse a typed cooldown for a schedule that has none.
    filled.cooldown_steps = optim.cooldown_steps or max(1, round(_COOLDOWN_SHARE * (optim.decay_steps or max_steps)))
    return filled


def _implied_state(stored: Progress) -> dict[str, Any]:
    """Of a checkpoint of version 1, whose schedule was the cosine."""
    optim = OptimConfig(**stored.config["optim"])
    max_steps = stored.config["trainer"]["max_steps"]
    return LearningRate(_with_lengths(optim, max_steps), max_steps).state(stored.step)
