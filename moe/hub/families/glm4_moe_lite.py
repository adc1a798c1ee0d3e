"""GLM-4.7-Flash: DeepSeek-V3's block, with a list of the layers that have experts."""

from moe.config.model import Architecture
from moe.errors import require
from moe.hub.attention import LATENT_ATTENTION
from moe.hub.family import Family
from moe.hub.layout import Layout
from moe.hub.rules import BACKBONE, SIGMOID_EXPERTS, Settings, checked, layer_count, sparse_layers


class _LayerTypes:
    def read(self, settings: Settings) -> Settings:
        layers = layer_count(settings)
        kinds = checked(settings, "mlp_layer_types", list | None) or ["dense", *["sparse"] * (layers - 1)]
        require(len(kinds) == layers, f"mlp_layer_types has {len(kinds)} entries for {layers} layers.")
        return sparse_layers([layer for layer, kind in enumerate(kinds) if kind == "sparse"], layers, "mlp_layer_types")

    def write(self, architecture: Architecture) -> Settings:
        model = architecture.model
        kinds = ["sparse" if layer in model.moe_layers else "dense" for layer in range(model.layers)]
        return {"mlp_layer_types": kinds, "first_k_dense_replace": model.dense_layers}  # inference engines read this


FAMILY = Family(
    model_type="glm4_moe_lite",
    model_class="Glm4MoeLiteForCausalLM",
    preset="glm45",
    defaults={
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e4,
        "num_key_value_heads": 20,
        "num_experts_per_tok": 4,
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.8,
        "mlp_layer_types": None,
        "q_lora_rank": 768,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "rope_interleave": True,
    },
    rules=(*BACKBONE, *SIGMOID_EXPERTS, _LayerTypes(), *LATENT_ATTENTION),
    layout=Layout(always_shared=True),
    has_selection_bias=True,
    has_mtp=True,
)
