"""Qwen3-30B-A3B and Qwen3-235B-A22B."""

from moe.hub.attention import HEAD_DIM, AttentionBias, Rotary, Window
from moe.hub.family import Family
from moe.hub.rules import BACKBONE, QWEN_EXPERTS, Always

FAMILY = Family(
    model_type="qwen3_moe",
    model_class="Qwen3MoeForCausalLM",
    preset="qwen3",
    defaults={
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "num_key_value_heads": 4,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
        "decoder_sparse_step": 1,
        "mlp_only_layers": None,
        "attention_bias": False,
        "use_sliding_window": False,
        "sliding_window": 4096,
    },
    rules=(
        *BACKBONE,
        *QWEN_EXPERTS,
        HEAD_DIM,
        Always("model.qk_norm", "head"),
        AttentionBias(),
        Rotary(),
        Window(switch=True),
    ),
)
