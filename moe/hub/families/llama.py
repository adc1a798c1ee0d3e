"""Llama 2 and 3, SmolLM and the other dense models of that shape."""

from moe.config.model import Architecture
from moe.errors import require
from moe.hub.attention import HEAD_DIM, AttentionBias, Rotary
from moe.hub.family import Family
from moe.hub.rules import (
    BACKBONE,
    Dense,
    Only,
    Settings,
)


class _WholeHeads:
    """transformers refuses a Llama whose heads do not divide its width, even with a `head_dim`."""

    def read(self, settings: Settings) -> Settings:
        hidden, heads = settings["hidden_size"], settings["num_attention_heads"]
        require(heads and hidden % heads == 0, f"num_attention_heads={heads} does not divide hidden_size={hidden}.")
        return {}

    def write(self, architecture: Architecture) -> Settings:
        return {}


FAMILY = Family(
    model_type="llama",
    model_class="LlamaForCausalLM",
    preset="mixtral",
    defaults={
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "num_key_value_heads": None,
        "attention_bias": False,
    },
    rules=(*BACKBONE, Dense(), HEAD_DIM, AttentionBias(), Rotary(), Only("mlp_bias", False), _WholeHeads()),
)
