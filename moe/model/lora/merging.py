"""Stored adapters and their base, read as the weights of a model that has no adapters."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from moe.model.lora.adapters import factor_names
from moe.model.weights import WeightSource


class Trained(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def __getitem__(self, name: str) -> Tensor: ...


@dataclass(frozen=True)
class MergedWeights:
    """In fp32, since bf16 would round a small update away."""

    trained: Trained  # the factors, and whatever else the run stored
    base: WeightSource | None  # for all that it did not
    scale: float

    def read(self, name: str, part: tuple[slice, ...]) -> Tensor:
        weight = self.trained[name][part] if self.base is None or name in self.trained else self.base.read(name, part)
        a, b = factor_names(name)
        if a not in self.trained:
            return weight.float() if weight.is_floating_point() else weight
        *experts, rows, columns = part
        update = self.trained[b][*experts, rows] @ self.trained[a][*experts, :, columns]
        return update.mul_(self.scale).add_(weight)
