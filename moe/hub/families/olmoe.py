"""OLMoE. It has no `head_dim`, since its query norm is always as wide as the model."""

from moe.hub.attention import AttentionBias, Rotary
from moe.hub.family import Family
from moe.hub.rules import BACKBONE, TOP_K, Always, Key, Only

FAMILY = Family(
    model_type="olmoe",
    model_class="OlmoeForCausalLM",
    preset="olmoe",
    defaults={
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e4,
        "num_key_value_heads": None,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
        "attention_bias": False,
    },
    rules=(
        *BACKBONE,
        TOP_K,
        Key("num_experts", "moe.num_experts", also="num_local_experts"),
        Key("intermediate_size", "model.expert_width"),
        Key("norm_topk_prob", "router.renormalize"),
        Always("model.qk_norm", "projection"),
        AttentionBias(),
        Only("clip_qkv", None),
        Rotary(),
    ),
)
