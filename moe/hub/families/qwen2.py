"""The dense Qwen1.5, Qwen2 and Qwen2.5."""

from moe.hub.attention import HEAD_DIM, QWEN_WINDOW, Rotary
from moe.hub.family import Family
from moe.hub.rules import BACKBONE, Always, Dense

FAMILY = Family(
    model_type="qwen2",
    model_class="Qwen2ForCausalLM",
    preset="qwen3",
    defaults={
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "num_key_value_heads": 32,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
    },
    rules=(*BACKBONE, Dense(), HEAD_DIM, Always("model.qkv_bias", True), Rotary(), QWEN_WINDOW),
)
