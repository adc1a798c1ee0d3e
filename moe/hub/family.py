"""What one `model_type` of transformers is: the rules of its config.json, and the layout of its tensors."""

from dataclasses import dataclass, field
from typing import Any

from moe.config.layer import BackendConfig
from moe.config.model import Architecture
from moe.errors import UserError
from moe.hub.layout import Layout
from moe.hub.rules import GROUPS, Rule, Settings

_COMMON_DEFAULTS = {"tie_word_embeddings": False, "head_dim": None, "max_position_embeddings": None}


@dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str
    model_class: str
    preset: str  # the `moe=` whose balance suits it
    defaults: Settings  # what transformers takes for a key that config.json leaves out
    rules: tuple[Rule, ...]
    layout: Layout = field(default_factory=Layout)
    has_selection_bias: bool = False
    has_mtp: bool = False  # its releases store multi-token prediction as further layers

    def read(self, stored: Settings) -> Architecture:
        """Refuses whatever would compute another function here than in transformers."""
        settings = _COMMON_DEFAULTS | self.defaults | stored
        groups: dict[str, Any] = {group: {} for group in GROUPS}
        try:
            for rule in self.rules:
                for key, value in rule.read(settings).items():
                    group, name = key.split(".")
                    groups[group][name] = value
        except KeyError as error:
            raise UserError(f"it lacks the key {error}.") from None
        parts: dict[str, Any] = {group: kind(**groups[group]) for group, kind in GROUPS.items()}
        parts["topk"].check_fits(parts["moe"].num_experts)
        return Architecture(**parts, backend=BackendConfig(name="auto"))

    def write(self, architecture: Architecture) -> Settings:
        """As much of a canonical `architecture` as this family can say."""
        stored: Settings = {"architectures": [self.model_class], "model_type": self.model_type}
        for rule in self.rules:
            stored |= rule.write(architecture)
        return stored
