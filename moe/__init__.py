"""Training recipes for Mixture-of-Experts language models.

Shapes, everywhere in this package: B sequences, S positions, T tokens (B * S), H hidden size, I expert width,
E experts, K experts per token, L MoE layers, V vocabulary.
"""

from typing import TYPE_CHECKING, Any

from moe.config.layer import MoEConfig, RouterConfig, TopKConfig

if TYPE_CHECKING:
    from moe.model.moe_layer import MoELayer

__all__ = ["MoEConfig", "MoELayer", "RouterConfig", "TopKConfig"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help` and config errors do not wait for torch.
    if name == "MoELayer":
        from moe.model.moe_layer import MoELayer

        return MoELayer
    raise AttributeError(f"module 'moe' has no attribute {name!r}")
