"""OpenAI's gpt-oss: sinks, a window in every other layer, biases throughout, and transposed experts."""

from torch import Tensor

from moe.hub.attention import HEAD_DIM, AttentionBias, Rotary, Window
from moe.hub.family import Family
from moe.hub.layout import Layout
from moe.hub.rules import (
    BACKBONE,
    TOP_K,
    Always,
    Key,
    Only,
)

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class _Layout(Layout):
    """Theirs are [E, in, out], and the gate's outputs alternate with the up projection's."""

    def pack(self, name: str, tensor: Tensor) -> Tensor:
        if "gate_up_proj" in name:
            tensor = tensor.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
        return tensor.mT if tensor.ndim == 3 else tensor

    def unpack(self, name: str, tensor: Tensor) -> Tensor:
        tensor = tensor.mT if tensor.ndim == 3 else tensor
        return tensor.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2) if "gate_up_proj" in name else tensor


FAMILY = Family(
    model_type="gpt_oss",
    model_class="GptOssForCausalLM",
    preset="gpt_oss",
    defaults={
        "rms_norm_eps": 1e-5,
        "rope_theta": 1.5e5,
        "num_key_value_heads": 8,
        "num_experts_per_tok": 4,
        "head_dim": 64,
        "attention_bias": True,
        "sliding_window": 128,
        "swiglu_limit": 7.0,
    },
    rules=(
        *BACKBONE,
        TOP_K,
        Key("num_local_experts", "moe.num_experts", also="num_experts"),
        Key("intermediate_size", "model.expert_width"),
        Always("router.score", "topk_softmax"),
        Always("router.logit_bias", True),
        Always("moe.linear_bias", True),
        Always("moe.activation", "gpt_oss_swiglu"),
        Key("swiglu_limit", "moe.activation_limit"),
        Only("swiglu_alpha", 1.702),
        HEAD_DIM,
        AttentionBias(),
        Always("model.attention_sinks", True),
        Rotary(default_scaling=_YARN),
        Window(by_default=lambda settings, layer: layer % 2 == 0),
    ),
    layout=_Layout(renamed={"router.gate.": "router."}, stacked=True),
)
