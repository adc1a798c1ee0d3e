"""Training recipes for Mixture-of-Experts language models.

Shapes, everywhere in this package: B sequences, S positions, T tokens (B * S), H hidden size, I expert width,
E experts, K experts per token, L MoE layers, V vocabulary.
"""

import importlib
from typing import TYPE_CHECKING, Any

from moe.config.layer import MoEConfig, RouterConfig, TopKConfig
from moe.registry import (
    register_backend,
    register_bias_rule,
    register_loss,
    register_optimizer,
    register_schedule,
    register_score,
    register_selection,
)

if TYPE_CHECKING:
    from moe.model.moe_layer import MoELayer
    from moe.runs.stored_model import load_model

__version__ = "0.2.0"
__all__ = [
    "MoEConfig",
    "MoELayer",
    "RouterConfig",
    "TopKConfig",
    "load_model",
    "register_backend",
    "register_bias_rule",
    "register_loss",
    "register_optimizer",
    "register_schedule",
    "register_score",
    "register_selection",
]

_LATE = {"MoELayer": "moe.model.moe_layer", "load_model": "moe.runs.stored_model"}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help` and config errors do not wait for torch.
    if name in _LATE:
        return getattr(importlib.import_module(_LATE[name]), name)
    raise AttributeError(f"module 'moe' has no attribute {name!r}")
