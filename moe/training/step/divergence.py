"""Keeping a step that is not finite from the weights, without waiting for the device to say so."""

import math

import torch
from torch import Tensor

from moe.errors import require


class DivergenceGuard:
    """Remembers, on the device, the first step with a value that is not finite. No later step may be applied either."""

    def __init__(self, device: torch.device) -> None:
        self.tripped = torch.zeros((), dtype=torch.bool, device=device)
        self._step = torch.zeros((), dtype=torch.int64, device=device)  # the last one seen before it tripped
        self._values = torch.zeros((), device=device)  # and that step's values
        self._names: list[str] = []

    def watch(self, step: int, values: dict[str, Tensor]) -> None:
        """Takes scalars that are the same on every rank."""
        self._names = list(values)
        self._step = self._step.masked_fill(~self.tripped, step)
        self._values = torch.where(self.tripped, self._values, torch.stack(list(values.values())))
        self.tripped = ~self._values.isfinite().all()

    def check(self) -> None:
        """Waits for the device, and stops the run if a step has diverged."""
        if self.tripped:
            require_finite(dict(zip(self._names, self._values.tolist(), strict=True)), int(self._step))


def require_finite(metrics: dict[str, float], step: int) -> None:
    broken = ", ".join(f"{name} is {value}" for name, value in metrics.items() if not math.isfinite(value))
    require(
        not broken,
        f"Training diverged at step {step}: {broken}. Nothing of this step was saved.\n"
        "Lower optim.lr or raise optim.warmup_steps; resume= continues from the last checkpoint.",
    )
