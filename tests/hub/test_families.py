"""Each family in and out, against tiny random transformers models."""

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig

import moe
from moe.errors import UserError
from moe.hub import writing
from moe.hub.equivalence import canonical
from moe.hub.families import FAMILIES, read_config, write_config
from tests.hub.releases import SIZES, TOKENS, VARIANTS, YARN, export, opened, read_json, saved, tensors_in
from tests.support import assert_close


def next_token_loss(logits):
    return F.cross_entropy(logits[:, :-1].mT, TOKENS[:, 1:])


def test_every_family_is_among_the_variants():
    assert FAMILIES.keys() <= VARIANTS.keys()


@pytest.mark.parametrize("variant", VARIANTS)
def test_our_logits_and_gradients_are_theirs(tmp_path, variant):
    theirs = saved(variant, tmp_path / "released", max_shard_size="30KB")
    theirs.save_pretrained(tmp_path / "as held", save_original_format=False)
    ours, expected = moe.load_model(tmp_path / "released"), theirs(TOKENS).logits
    assert not ours.training
    assert_close(logits := ours(TOKENS), expected)
    assert torch.equal(moe.load_model(tmp_path / "as held")(TOKENS), logits)

    next_token_loss(logits).backward()
    next_token_loss(expected).backward()
    layout = FAMILIES[theirs.config.model_type].layout
    assert_close(
        {layout.in_memory(name): layout.pack(name, each.grad) for name, each in ours.named_parameters()},
        {name: each.grad for name, each in theirs.named_parameters() if each.numel()},
    )


@pytest.mark.parametrize("variant", VARIANTS)
def test_import_then_export_returns_the_same_tensors(tmp_path, variant, monkeypatch):
    monkeypatch.setattr(writing, "SHARD_BYTES", 40_000)
    theirs = saved(variant, tmp_path / "in", torch.bfloat16)
    before, after = tensors_in(tmp_path / "in"), tensors_in(export(tmp_path / "in", tmp_path / "out"))
    assert before.keys() == after.keys() and len(list(tmp_path.glob("out/*.safetensors"))) > 1
    assert all(torch.equal(tensor, after[name]) for name, tensor in before.items())
    assert after["model.embed_tokens.weight"].dtype == torch.bfloat16
    assert type(exported := opened(tmp_path / "out")) is type(theirs)
    assert torch.equal(exported(TOKENS).logits, opened(tmp_path / "in")(TOKENS).logits)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_keys_left_out_of_a_config_get_transformers_defaults(model_type):
    windows = {"use_sliding_window": True, "num_hidden_layers": 40} if model_type.startswith("qwen") else {}
    full = AutoConfig.for_model(model_type, hidden_size=384 * 4, **windows).to_dict()
    optional = {*FAMILIES[model_type].defaults, "rope_parameters", "layer_types", "tie_word_embeddings"}
    sparse = {key: value for key, value in full.items() if key not in optional} | windows
    assert canonical(read_config(sparse)) == canonical(read_config(full))


def test_gpt_oss_without_a_window_or_a_stretch_does_not_get_the_default_ones(tmp_path):
    plain = {"layer_types": ["full_attention"] * 2, "rope_parameters": {"rope_type": "default", "rope_theta": 100.0}}
    theirs = saved("gpt_oss", tmp_path / "in", changes=plain)
    assert_close(opened(export(tmp_path / "in", tmp_path / "out"))(TOKENS).logits, theirs(TOKENS).logits)
    assert read_json(tmp_path / "out/config.json")["model_type"] == "gpt_oss"


def config_of(variant, **changes):
    return {"model_type": variant} | SIZES | VARIANTS[variant] | changes


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (config_of("llama", model_type="gemma"), "model_type=gemma is not supported. We read: deepseek_v3"),
        (config_of("llama", model_type=["llama"]), "is not supported"),
        (config_of("llama", mlp_bias=True), "mlp_bias=True"),
        (config_of("llama", hidden_size="48"), 'hidden_size="48" must be a whole number'),
        (config_of("llama", partial_rotary_factor=0.5), "partial_rotary_factor=0.5"),
        (config_of("llama", rope_scaling=YARN | {"rope_type": "llama3"}), "lacks the key 'high_freq_factor'"),
        (config_of("glm4_moe", hidden_act="gelu"), "hidden_act=gelu"),
        (config_of("glm4_moe", rope_scaling={"type": "dynamic", "factor": 2}), "scaling dynamic is not supported"),
        (config_of("glm4_moe", rope_scaling="yarn"), 'rope_scaling="yarn" must be an object'),
        (config_of("deepseek_v3", attention_bias=True), "attention_bias=True"),
        (config_of("olmoe", clip_qkv=8.0), "clip_qkv=8.0"),
        (config_of("olmoe", num_experts_per_tok=7), "topk.k=7 is more than"),
        (config_of("gpt_oss", swiglu_alpha=1.0), "swiglu_alpha=1.0"),
        (config_of("gpt_oss", layer_types=["full_attention", "linear_attention"]), "layer_types must have"),
        (config_of("qwen3_moe", mlp_only_layers=[1]), r"mlp_only_layers=\[1\] is not supported"),
        (config_of("glm4_moe_lite", mlp_layer_types=["sparse", "dense"]), "mlp_layer_types is not supported"),
        (config_of("granitemoe", logits_scaling=0), "logits_scaling=0.0 must be above 0"),
    ],
)
def test_configs_that_would_compute_something_else_are_refused(config, words):
    with pytest.raises(UserError, match=words):
        read_config(config)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_no_value_in_a_config_gives_a_traceback(model_type):
    config = write_config(read_config(config_of(model_type)), model_type)
    refused = 0
    for key in config:
        for value in (None, 0, -1, 1.5, "text", [None], {"a": 1}, 10**400, float("nan")):
            try:
                read_config(config | {key: value})
            except UserError:
                refused += 1
    assert refused > 5 * len(config)
