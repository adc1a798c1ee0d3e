"""What the decoder's tensors are called in a Hugging Face checkpoint, and how they lie there."""

import re
from dataclasses import dataclass, field

from torch import Tensor

from moe.config.model import Architecture

_ROUTER = {"router.gate.": "gate.", "router.selection_bias": "gate.e_score_correction_bias"}
_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


@dataclass(frozen=True, kw_only=True)
class Layout:
    renamed: dict[str, str] = field(default_factory=dict)  # parts of our names, as transformers' modules have them
    released: dict[str, str] = field(default_factory=dict)  # parts of those names, as the released files have them
    stacked: bool = False  # whether those files hold all of a layer's experts in one tensor
    always_shared: bool = False  # whether transformers builds a shared expert even of no width

    def in_memory(self, name: str) -> str:
        """As transformers holds the tensor, with the experts stacked."""
        name = _replace(name, self.renamed, _ROUTER)
        return name if name.startswith("lm_head") else f"model.{name}"

    def whole_names(self, name: str) -> tuple[str, str]:
        """Under which a file may hold the tensor in one piece."""
        return _replace(self.in_memory(name), self.released), self.in_memory(name)

    def is_split(self, name: str) -> bool:
        return is_of_experts(name) and not self.stacked

    def expert_names(self, name: str, expert: int) -> list[str]:
        """Of the matrices whose rows make up that expert's part of a split tensor."""
        prefix, _, projection = self.in_memory(name).rpartition(".")
        return [_replace(f"{prefix}.{expert}.{part}.weight", self.released) for part in _PARTS[projection]]

    def pack(self, name: str, tensor: Tensor) -> Tensor:
        """Our tensor as they hold it. The first axis stays, so that a rank can read its own experts alone."""
        return tensor

    def unpack(self, name: str, tensor: Tensor) -> Tensor:
        return tensor

    def pieces(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """Our tensor as a release stores it."""
        if not self.is_split(name):
            return {self.whole_names(name)[0]: self.pack(name, tensor)}
        pieces: dict[str, Tensor] = {}
        for expert, matrix in enumerate(tensor):
            names = self.expert_names(name, expert)
            pieces.update(zip(names, matrix.chunk(len(names)), strict=True))
        return pieces

    def idle(self, architecture: Architecture) -> dict[str, tuple[int, ...]]:
        """The shapes of the tensors that transformers builds and that have no effect, by what we would call them."""
        model = architecture.model
        if not self.always_shared or architecture.moe.shared_size(model.expert_width):
            return {}
        shapes = self.idle_shared(model.hidden)
        return {f"layers.{layer}.mlp.{name}": shape for layer in model.moe_layers for name, shape in shapes.items()}

    def idle_shared(self, hidden: int) -> dict[str, tuple[int, ...]]:
        shapes = {"gate": (0, hidden), "up": (0, hidden), "down": (hidden, 0)}
        return {f"shared_experts.{part}_proj.weight": shape for part, shape in shapes.items()}


def is_of_experts(name: str) -> bool:
    return ".mlp.experts." in name


def as_layer(name: str, layers: int) -> str:
    """Releases number the layers of multi-token prediction after the last of the model's `layers`."""
    if not (match := re.fullmatch(r"mtp\.(\d+)\.(.*)", name)):
        return name
    inner = "shared_head.norm.weight" if match[2] == "norm.weight" else match[2].removeprefix("block.")
    return f"layers.{layers + int(match[1])}.{inner}"


def _replace(name: str, *tables: dict[str, str]) -> str:
    for table in tables:
        for old, new in table.items():
            name = name.replace(old, new)
    return name
