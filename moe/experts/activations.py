"""Gated activations: two halves of the pre-activation in, one out."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from moe.config.layer import DEFAULT_LIMITS


@dataclass(frozen=True)
class Activation:
    name: str = "swiglu"
    custom_limit: float | None = None

    @property
    def limit(self) -> float | None:
        """Where the activation clamps, if it does."""
        return self.custom_limit or DEFAULT_LIMITS.get(self.name)

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        if (limit := self.limit) is not None:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        match self.name:
            case "swiglu" | "clamped_swiglu":
                return F.silu(gate) * up
            case "gpt_oss_swiglu":
                return gate * torch.sigmoid(1.702 * gate) * (up + 1)
            case "geglu":
                return F.gelu(gate, approximate="tanh") * up  # the form that SonicMoE computes
            case "reglu":
                return F.relu(gate) * up
        raise ValueError(f"Unknown activation {self.name!r}.")
