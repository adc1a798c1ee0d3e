"""IBM's Granite 3 MoE models: Mixtral's block with four multipliers."""

from moe.config.model import Architecture
from moe.errors import require
from moe.hub.attention import HEAD_DIM, AttentionBias, Rotary
from moe.hub.family import Family
from moe.hub.layout import Layout
from moe.hub.rules import BACKBONE, TOP_K, Always, Key, Settings, checked


class _Scales:
    def read(self, settings: Settings) -> Settings:
        divisor = checked(settings, "logits_scaling", float)
        require(divisor > 0, f"logits_scaling={divisor} must be above 0.")
        attention = checked(settings, "attention_multiplier", float)
        return {"model.logit_scale": 1 / divisor, "model.attention_scale": attention}

    def write(self, architecture: Architecture) -> Settings:
        model = architecture.model
        attention = model.attention_scale or model.head_size**-0.5
        return {"logits_scaling": 1 / model.logit_scale, "attention_multiplier": attention}


FAMILY = Family(
    model_type="granitemoe",
    model_class="GraniteMoeForCausalLM",
    preset="qwen3",
    defaults={
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "num_key_value_heads": None,
        "num_experts_per_tok": 2,
        "attention_bias": False,
        "embedding_multiplier": 1.0,
        "residual_multiplier": 1.0,
        "attention_multiplier": 1.0,
        "logits_scaling": 1.0,
    },
    rules=(
        *BACKBONE,
        TOP_K,
        Key("num_local_experts", "moe.num_experts", also="num_experts"),
        Key("intermediate_size", "model.expert_width"),
        Always("router.score", "topk_softmax"),
        HEAD_DIM,
        AttentionBias(),
        Rotary(),
        Key("embedding_multiplier", "model.embedding_scale"),
        Key("residual_multiplier", "model.residual_scale"),
        _Scales(),
    ),
    layout=Layout(
        renamed={"mlp.router.gate.": "block_sparse_moe.router.", ".mlp.": ".block_sparse_moe."},
        released={
            "experts.gate_up_proj": "input_linear.weight",
            "experts.down_proj": "output_linear.weight",
            "router.": "router.layer.",
        },
        stacked=True,
    ),
)
