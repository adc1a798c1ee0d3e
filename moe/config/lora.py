"""What describes the low-rank adapters. conf/config.yaml explains each key."""

from dataclasses import dataclass, field

from moe.config.limits import require_within_limits
from moe.config.optim import ROLES
from moe.errors import require, require_choice, require_positive

ADAPTABLE = ("attention", "dense_mlp", "experts", "shared_experts")


@dataclass(kw_only=True)
class LoraConfig:
    rank: int | None = None
    alpha: float = 32.0
    roles: list[str] = field(default_factory=lambda: [*ADAPTABLE])
    unfreeze: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        require_within_limits("lora", self)
        require_positive("lora", self, "rank", "alpha")
        for role in self.roles:
            require_choice("lora.roles", role, ADAPTABLE)
        for role in self.unfreeze:
            require_choice("lora.unfreeze", role, ROLES)
            require(role not in self.roles, f"lora.unfreeze and lora.roles both have {role}. Remove it from one.")

    @property
    def scale(self) -> float:
        """Of the product of an adapter's two factors."""
        return self.alpha / (self.rank or 1)
