"""DeepSeek-V3 and R1, and Moonlight."""

from moe.hub.attention import LATENT_ATTENTION
from moe.hub.family import Family
from moe.hub.layout import Layout
from moe.hub.rules import BACKBONE, SIGMOID_EXPERTS, Key

FAMILY = Family(
    model_type="deepseek_v3",
    model_class="DeepseekV3ForCausalLM",
    preset="deepseek_v3",
    defaults={
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "num_key_value_heads": 128,
        "num_experts_per_tok": 8,
        "n_shared_experts": 1,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "first_k_dense_replace": 3,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "rope_interleave": True,
    },
    rules=(*BACKBONE, *SIGMOID_EXPERTS, Key("first_k_dense_replace", "model.dense_layers"), *LATENT_ATTENTION),
    layout=Layout(always_shared=True),
    has_selection_bias=True,
    has_mtp=True,
)
