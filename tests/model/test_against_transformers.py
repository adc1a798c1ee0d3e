"""Our presets against transformers' models, on shared random weights, in fp32."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from moe.commands.hydra_app import compose
from moe.model.decoder import Decoder
from tests.support import assert_close

SIZES = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 50}
OUR_SIZES = ["model.hidden=48", "model.layers=2", "model.heads=4", "model.expert_width=20"]
GQA, OUR_GQA = {"num_key_value_heads": 2, "head_dim": 16}, ["model.kv_heads=2", "model.head_dim=16"]
WIDTH = {"moe_intermediate_size": 20, "intermediate_size": 36}
GLM = {**GQA, **WIDTH, "num_experts_per_tok": 8, "first_k_dense_replace": 1, "attention_bias": True}
OUR_GLM = [*OUR_GQA, "model.dense_layers=1", "model.dense_width=36"]


def rope(theta, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": theta, **more}}


# preset: the model type with its released routing and attention, then our backbone (None where we have only the layer)
FAMILIES = {
    "glm45": (
        "glm4_moe",
        GLM
        | rope(1e6, partial_rotary_factor=0.5)
        | {"n_routed_experts": 160, "routed_scaling_factor": 2.5, "use_qk_norm": True},
        ["model=glm45", *OUR_GLM],
    ),
    "glm45_air": (
        "glm4_moe",
        GLM | rope(1e6, partial_rotary_factor=0.5) | {"n_routed_experts": 128},
        ["model=glm45_air", *OUR_GLM],
    ),
    "qwen3": (
        "qwen3_moe",
        GQA | WIDTH | rope(1e6) | {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True},
        ["model=qwen3_30b", *OUR_GQA],
    ),
    "mixtral": ("mixtral", GQA | {"intermediate_size": 20}, ["model=mixtral_8x7b", *OUR_GQA]),
    "olmoe": ("olmoe", {"intermediate_size": 20, "eos_token_id": 2, "pad_token_id": None}, ["model=olmoe_1b_7b"]),
    "deepseek_v3": ("deepseek_v3", WIDTH | {"first_k_dense_replace": 0, "num_key_value_heads": 4}, None),
    "deepseek_v4": (
        "deepseek_v4",
        {"moe_intermediate_size": 20, "mlp_layer_types": ["moe", "moe"], "head_dim": 64},
        None,
    ),
    "gpt_oss": ("gpt_oss", GQA | {"intermediate_size": 20, "num_local_experts": 32}, None),
}
RENAMED = {
    "mlp.gate.e_score_correction_bias": "mlp.router.selection_bias",
    "mlp.router.weight": "mlp.router.gate.weight",
    "mlp.router.bias": "mlp.router.gate.bias",
    "mlp.gate.weight": "mlp.router.gate.weight",
}


def build(family, backend):
    model_type, settings, backbone = FAMILIES[family]
    config = AutoConfig.for_model(model_type, **SIZES | settings)
    theirs = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, tensor in theirs.state_dict().items():
        tensor.normal_(mean=1.0 if "norm" in name else 0.0, std=0.15)
    overrides = [f"moe={family}", f"backend={backend}", *(backbone or []), *OUR_SIZES]
    return theirs, Decoder(compose(overrides), vocab_size=50)


def in_our_layout(tensors, family):
    converted = {}
    for name, tensor in tensors.items():
        if family == "gpt_oss" and "experts" in name:
            tensor = tensor.mT if tensor.ndim == 3 else tensor
            tensor = torch.cat([tensor[:, 0::2], tensor[:, 1::2]], 1) if "gate_up" in name else tensor
        for old, new in RENAMED.items():
            name = name.replace(old, new)
        converted[name.removeprefix("model.")] = tensor
    return converted


def compare(theirs, ours, family, their_output, our_output):
    upstream = torch.randn_like(their_output)
    their_output.backward(upstream)
    our_output.backward(upstream)
    assert_close(our_output, their_output)
    gradients = [{name: each.grad for name, each in model.named_parameters()} for model in (ours, theirs)]
    assert_close(gradients[0], in_our_layout(gradients[1], family))


def share_weights(theirs, ours, family):
    result = ours.load_state_dict(in_our_layout(theirs.state_dict(), family), strict=False)
    assert not result.unexpected_keys and all(name.endswith("selection_bias") for name in result.missing_keys)
    for name in result.missing_keys:
        assert not ours.get_buffer(name).any()


@pytest.mark.parametrize("backend", ["reference", "grouped_mm"])
@pytest.mark.parametrize("family", FAMILIES)
def test_moe_layer(family, backend):
    theirs, ours = build(family, backend)
    theirs, ours = (
        torch.nn.ModuleDict({"mlp": theirs.model.layers[1].mlp}),
        torch.nn.ModuleDict({"mlp": ours.layers[1].mlp}),
    )
    share_weights(theirs, ours, family)
    with torch.no_grad():  # large enough for the clamped activations to clamp
        for model in (theirs, ours):
            for name, parameter in model.named_parameters():
                parameter *= 6 if "gate_up" in name or "shared" in name else 1
    hidden = torch.randn(2, 19, 48)
    their_hidden, our_hidden = hidden.clone().requires_grad_(), hidden.clone().requires_grad_()
    expected = theirs.mlp(their_hidden)
    compare(theirs, ours, family, expected[0] if isinstance(expected, tuple) else expected, ours.mlp(our_hidden)[0])
    assert_close(our_hidden.grad, their_hidden.grad)


@pytest.mark.parametrize("family", [name for name, (*_, backbone) in FAMILIES.items() if backbone])
def test_decoder(family):
    theirs, ours = build(family, "grouped_mm")
    share_weights(theirs, ours, family)
    tokens = torch.randint(50, (2, 19))
    compare(theirs, ours, family, theirs(tokens).logits, ours(tokens).logits)


@pytest.mark.parametrize(
    ("family", "model", "released"),
    [
        ("glm45", "glm45", 352_797_814_784),
        ("glm45_air", "glm45_air", 106_852_245_504),
        ("deepseek_v3", "deepseek_v3", 671_026_404_352),
        ("qwen3", "qwen3_30b", 30_532_122_624),
        ("mixtral", "mixtral_8x7b", 46_702_792_704),
        ("olmoe", "olmoe_1b_7b", 6_919_161_856),
    ],
)
def test_released_parameter_counts(family, model, released):
    config = compose([f"moe={family}", f"model={model}"])
    with torch.device("meta"):
        assert Decoder(config, config.model.vocab_size).parameter_counts()[0] == released
