"""Mixtral."""

from moe.hub.attention import HEAD_DIM, Rotary, Window
from moe.hub.family import Family
from moe.hub.layout import Layout
from moe.hub.rules import BACKBONE, TOP_K, Key

FAMILY = Family(
    model_type="mixtral",
    model_class="MixtralForCausalLM",
    preset="mixtral",
    defaults={
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_key_value_heads": 8,
        "num_experts_per_tok": 2,
        "sliding_window": None,
    },
    rules=(
        *BACKBONE,
        TOP_K,
        Key("num_local_experts", "moe.num_experts", also="num_experts"),
        Key("intermediate_size", "model.expert_width"),
        HEAD_DIM,
        Rotary(),
        Window(),
    ),
    layout=Layout(released={".mlp.": ".block_sparse_moe.", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}),
)
