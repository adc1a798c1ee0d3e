"""One file for each `model_type`, and the choice among them."""

import contextlib
import importlib

from moe.config.model import Architecture
from moe.errors import UserError, require
from moe.hub.equivalence import canonical, differences
from moe.hub.family import Family
from moe.hub.rules import Settings

# Where several can express a model, it is written as the first.
_NAMES = (
    "llama",
    "qwen2",
    "qwen3",
    "mixtral",
    "qwen3_moe",
    "olmoe",
    "glm4_moe",
    "deepseek_v3",
    "qwen2_moe",
    "granitemoe",
    "gpt_oss",
    "glm4_moe_lite",
)
FAMILIES: dict[str, Family] = {name: importlib.import_module(f"{__name__}.{name}").FAMILY for name in _NAMES}
# A family that differs in one of these is further from a model than one that differs in any others.
_DEFINING = ("model.kv_rank", "moe.num_experts", "router.score", "model.qk_norm")


def read_config(stored: Settings) -> Architecture:
    model_type = stored.get("model_type")
    require(
        isinstance(model_type, str) and model_type in FAMILIES,
        f"model_type={str(model_type)[:60]} is not supported. We read: {', '.join(sorted(FAMILIES))}.",
    )
    return FAMILIES[stored["model_type"]].read(stored)


def write_config(architecture: Architecture, model_type: str | None = None) -> Settings:
    """For a family that computes the very same function: read back, it must equal ours. `model_type` is tried first."""
    ours = canonical(architecture)
    lacking: dict[str, dict[str, str]] = {}
    for family in sorted(FAMILIES.values(), key=lambda family: family.model_type != model_type):
        stored = family.write(ours)
        with contextlib.suppress(UserError):  # no model of that family at all, such as one without its latent
            lacking[family.model_type] = differences(ours, canonical(family.read(stored)))
            if not lacking[family.model_type]:
                return stored
    nearest = min(lacking, key=lambda name: (*(key in lacking[name] for key in _DEFINING), len(lacking[name])))
    lines = [f"transformers' nearest architecture, {nearest}, cannot express:", *lacking[nearest].values()]
    raise UserError("\n  ".join(lines))
