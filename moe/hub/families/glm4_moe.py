"""GLM-4.5, GLM-4.5-Air and their successors."""

from moe.config.model import Architecture
from moe.hub.attention import HEAD_DIM, Rotary
from moe.hub.family import Family
from moe.hub.layout import Layout
from moe.hub.rules import BACKBONE, SIGMOID_EXPERTS, Key, Settings, checked


class _HeadNorm:
    def read(self, settings: Settings) -> Settings:
        return {"model.qk_norm": "head" if checked(settings, "use_qk_norm", bool) else "none"}

    def write(self, architecture: Architecture) -> Settings:
        return {"use_qk_norm": architecture.model.qk_norm == "head"}


FAMILY = Family(
    model_type="glm4_moe",
    model_class="Glm4MoeForCausalLM",
    preset="glm45",
    defaults={
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e4,
        "num_key_value_heads": 8,
        "num_experts_per_tok": 8,
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
        "first_k_dense_replace": 1,
        "partial_rotary_factor": 0.5,
        "use_qk_norm": False,
        "attention_bias": False,
    },
    rules=(
        *BACKBONE,
        *SIGMOID_EXPERTS,
        Key("first_k_dense_replace", "model.dense_layers"),
        HEAD_DIM,
        _HeadNorm(),
        Key("attention_bias", "model.qkv_bias"),
        Rotary(partial=True),
    ),
    layout=Layout(always_shared=True),
    has_selection_bias=True,
    has_mtp=True,
)
