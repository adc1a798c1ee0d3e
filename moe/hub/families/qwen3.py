"""The dense Qwen3."""

from moe.hub.attention import HEAD_DIM, QWEN_WINDOW, AttentionBias, Rotary
from moe.hub.family import Family
from moe.hub.rules import BACKBONE, Always, Dense

FAMILY = Family(
    model_type="qwen3",
    model_class="Qwen3ForCausalLM",
    preset="qwen3",
    defaults={
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "num_key_value_heads": 32,
        "head_dim": 128,
        "attention_bias": False,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
    },
    rules=(*BACKBONE, Dense(), HEAD_DIM, Always("model.qk_norm", "head"), AttentionBias(), Rotary(), QWEN_WINDOW),
)
