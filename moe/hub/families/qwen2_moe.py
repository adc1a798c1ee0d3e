"""Qwen1.5-MoE and Qwen2-57B-A14B, whose shared expert has its own width and a gate."""

from moe.config.model import Architecture
from moe.hub.attention import HEAD_DIM, Rotary, Window
from moe.hub.family import Family
from moe.hub.layout import Layout
from moe.hub.rules import BACKBONE, QWEN_EXPERTS, Key, Settings, checked


class _GatedShared:
    def read(self, settings: Settings) -> Settings:
        width = checked(settings, "shared_expert_intermediate_size", int)
        return {"moe.num_shared": 1, "moe.shared_width": width, "moe.shared_gate": True} if width else {}

    def write(self, architecture: Architecture) -> Settings:
        return {"shared_expert_intermediate_size": architecture.moe.shared_size(architecture.model.expert_width)}


class _Layout(Layout):
    def idle_shared(self, hidden: int) -> dict[str, tuple[int, ...]]:
        return super().idle_shared(hidden) | {"shared_gate.weight": (1, hidden)}


def _slides(settings: Settings, layer: int) -> bool:
    return layer % 2 == 0 and layer < checked(settings, "max_window_layers", int)


FAMILY = Family(
    model_type="qwen2_moe",
    model_class="Qwen2MoeForCausalLM",
    preset="qwen3",
    defaults={
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "num_key_value_heads": 16,
        "num_experts_per_tok": 4,
        "norm_topk_prob": False,
        "decoder_sparse_step": 1,
        "mlp_only_layers": None,
        "shared_expert_intermediate_size": 5632,
        "qkv_bias": True,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
    },
    rules=(
        *BACKBONE,
        *QWEN_EXPERTS,
        _GatedShared(),
        HEAD_DIM,
        Key("qkv_bias", "model.qkv_bias"),
        Rotary(),
        Window(switch=True, by_default=_slides),
    ),
    layout=_Layout(
        renamed={"shared_experts.": "shared_expert.", "shared_gate.": "shared_expert_gate."}, always_shared=True
    ),
)
