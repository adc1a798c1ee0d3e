"""Tiny random transformers models of every family, saved as their releases are."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from moe.commands.main import main

GRANITE, SMOL = "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
downloads = pytest.mark.skipif(
    os.environ.get("MOE_TEST_DOWNLOADS") != "1", reason="set MOE_TEST_DOWNLOADS=1 to download 3 GB of released weights"
)

SIZES = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"vocab_size": 260, "intermediate_size": 36, "num_experts_per_tok": 3, "eos_token_id": 2, "pad_token_id": None}
SIGMOID = {"n_routed_experts": 12, "moe_intermediate_size": 20, "first_k_dense_replace": 1}
SIGMOID |= {"n_group": 3, "topk_group": 2}
LATENT = SIGMOID | {"num_key_value_heads": 4, "kv_lora_rank": 14}
LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 6, "v_head_dim": 10}
QWEN = {"num_experts": 6, "moe_intermediate_size": 20}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
WINDOW, TIED = {"use_sliding_window": True, "sliding_window": 5}, {"tie_word_embeddings": True}
SCALES = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.2, "logits_scaling": 7.0}
VARIANTS = {
    "glm4_moe": SIGMOID | {"head_dim": 16, "use_qk_norm": True, "attention_bias": True, "routed_scaling_factor": 2.5},
    "glm4_moe unshared": SIGMOID | {"n_shared_experts": 0, "norm_topk_prob": False},
    "glm4_moe_lite": LATENT | {"q_lora_rank": 18},
    "deepseek_v3": LATENT | {"q_lora_rank": 18, "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    "deepseek_v3 plain": LATENT | {"q_lora_rank": None, "rope_interleave": False, "rms_norm_eps": 1e-3},
    "qwen3_moe": QWEN | {"head_dim": 16, "norm_topk_prob": True},
    "qwen3_moe stretched": QWEN | WINDOW | {"mlp_only_layers": [0], "rope_parameters": YARN, "attention_bias": True},
    "qwen2_moe": QWEN | {"shared_expert_intermediate_size": 28},
    "qwen2_moe stepped": QWEN
    | WINDOW
    | {"shared_expert_intermediate_size": 40, "num_hidden_layers": 4, "decoder_sparse_step": 2, "qkv_bias": False},
    "mixtral": {"num_local_experts": 6},
    "mixtral sliding": TIED | {"num_local_experts": 6, "sliding_window": 5},
    "olmoe": {"num_experts": 6},
    "granitemoe": SCALES | TIED | {"num_local_experts": 6},
    "gpt_oss": {"num_local_experts": 6, "head_dim": 16, "sliding_window": 5, "swiglu_limit": 1.5},
    "llama": TIED | {"rope_parameters": LLAMA3},
    "llama biased": {"attention_bias": True, "head_dim": 16},
    "qwen2": WINDOW | {"max_window_layers": 1},
    "qwen3": TIED | {"head_dim": 16},
}
TOKENS = torch.randint(256, (2, 23), generator=torch.Generator().manual_seed(0))


def saved(variant, folder, dtype=torch.float32, changes=None, **options):
    settings = json.loads(json.dumps(SIZES | VARIANTS[variant] | (changes or {})))
    config = AutoConfig.for_model(variant.split()[0], **settings)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager", attn_implementation="eager")
    for name, tensor in model.state_dict().items():
        tensor.normal_(mean=1.0 if "norm" in name else 0.0, std=0.15)
    model.to(dtype).save_pretrained(folder, **options)
    return model.eval()


def opened(folder, **options):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, experts_implementation="eager", **options
    )
    assert not any(report.values())
    return model


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def edit_tensors(folder, changes):
    """None removes one."""
    tensors = {name: tensor.clone() for name, tensor in (tensors_in(folder) | changes).items() if tensor is not None}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def read_json(path):
    return json.loads(path.read_text())


def edit_json(path, changes):
    path.write_text(json.dumps(read_json(path) | changes))


def export(source, out, *options):
    main(["export", str(source), str(out), *options])
    return out
