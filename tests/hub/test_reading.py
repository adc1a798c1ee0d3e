"""The files of a checkpoint: what is fetched and when, what is refused, and quantised tensors."""

import fnmatch
import math
import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import moe
from moe.commands.hydra_app import compose
from moe.errors import UserError
from moe.hub.reading import HubModel
from tests.hub.releases import TOKENS, edit_json, edit_tensors, export, opened, read_json, saved, tensors_in
from tests.support import assert_close, train

INDEX = "model.safetensors.index.json"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("glm")
    saved("glm4_moe", folder)
    return folder


@pytest.fixture
def glm(original, tmp_path):
    return shutil.copytree(original, tmp_path / "glm")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The folder of the repository owner/model, and that of the files which have been downloaded from it."""
    remote, cache = tmp_path / "remote", tmp_path / "cache"
    cache.mkdir()

    def download(name, allow_patterns, tqdm_class):
        for file in remote.iterdir():
            if (
                any(fnmatch.fnmatch(file.name, pattern) for pattern in allow_patterns)
                and not (cache / file.name).exists()
            ):
                shutil.copy(file, cache)
        return str(cache)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    return remote, cache


@pytest.mark.parametrize("shard", ["1GB", "60KB"])
def test_a_hub_id_fetches_the_config_before_the_weights(hub, shard):
    remote, cache = hub
    theirs = saved("olmoe", remote, max_shard_size=shard)
    assert compose(["init_from=owner/model", "data.tokenizer=bytes"]).moe.num_experts == 6
    assert not list(cache.glob("*safetensors*"))
    assert_close(moe.load_model("owner/model")(TOKENS), theirs(TOKENS).logits)


def test_the_files_that_the_index_names_are_fetched_and_no_others(hub):
    remote, cache = hub
    theirs = saved("glm4_moe", remote, max_shard_size="100KB")
    index = read_json(remote / INDEX)["weight_map"]
    (remote / index["model.norm.weight"]).rename(remote / "mtp.safetensors")
    moved = {key: "mtp.safetensors" for key, name in index.items() if name == index["model.norm.weight"]}
    edit_json(remote / INDEX, {"weight_map": index | moved})
    save_file({}, remote / "model-old.safetensors")
    assert_close(moe.load_model("owner/model")(TOKENS), theirs(TOKENS).logits)
    assert not (cache / "model-old.safetensors").exists()


@pytest.mark.parametrize(
    ("file", "changes", "words"),
    [
        ("config.json", {"quantization_config": {"quant_method": "awq"}}, "quantised with quant_method=awq"),
        ("config.json", {"quantization_config": {"quant_method": "fp8", "weight_block_size": None}}, "block_size=None"),
        ("config.json", {"hidden_act": "gelu"}, "by its config.json: hidden_act=gelu"),
        ("config.json", {"num_hidden_layers": 3}, "missing: model.layers.2.input_layernorm.weight"),
        ("config.json", {"num_hidden_layers": 1}, "unexpected: model.layers.1.input_layernorm.weight"),
        (INDEX, {"weight_map": {"lm_head.weight": "../other.safetensors"}}, "no file in that folder"),
        (INDEX, {"weight_map": []}, "has no weight_map"),
    ],
)
def test_the_config_and_the_index_are_refused_before_any_weights_are_fetched(hub, file, changes, words):
    remote, cache = hub
    saved("olmoe", remote, max_shard_size="60KB")
    edit_json(remote / file, changes)
    with pytest.raises(UserError, match=words):
        moe.load_model("owner/model")
    assert not list(cache.glob("*.safetensors"))


def test_a_stored_rotary_table_is_ignored(tmp_path):
    theirs = saved("deepseek_v3 plain", tmp_path)
    edit_tensors(tmp_path, {f"model.layers.{layer}.self_attn.rotary_emb.inv_freq": torch.ones(4) for layer in (0, 1)})
    assert_close(moe.load_model(tmp_path)(TOKENS), theirs(TOKENS).logits)


def test_a_tied_model_may_store_its_head_only_as_a_copy(tmp_path):
    theirs = saved("qwen3", tmp_path)
    edit_tensors(tmp_path, {"lm_head.weight": theirs.lm_head.weight.detach()})
    assert_close(moe.load_model(tmp_path)(TOKENS), theirs(TOKENS).logits)
    edit_tensors(tmp_path, {"lm_head.weight": torch.ones(260, 48)})
    with pytest.raises(UserError, match="is not its embedding"):
        moe.load_model(tmp_path)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model.layers.1.mlp.experts.7.up_proj.weight": None}, "missing: model.layers.1.mlp.experts.7.up_proj"),
        ({"model.layers.0.self_attn.o_proj.bias": torch.ones(48)}, "unexpected: model.layers.0.self_attn.o_proj.bias"),
        ({"model.layers.1.mlp.experts.0.down_proj.weight": torch.ones(20, 48)}, r"is \[20, 48\], not \[48, 20\]"),
        ({"lm_head.weight": torch.ones(260, 48).to(torch.float8_e4m3fn)}, "is quantised: lm_head.weight"),
    ],
)
def test_wrong_tensors_are_refused(glm, changes, words):
    edit_tensors(glm, changes)
    with pytest.raises(SystemExit, match=words):
        train(glm.parent / "run", f"init_from={glm}", "data.tokenizer=bytes")
    assert not (glm.parent / "run").exists()


def test_other_files_are_refused(glm):
    with (glm / "model.safetensors").open("r+b") as file:
        file.truncate(20_000)
    with pytest.raises(UserError, match=r"Cannot read .*model\.safetensors"):
        moe.load_model(glm)
    (glm / "model.safetensors").rename(glm / "pytorch_model.bin")
    with pytest.raises(UserError, match="safetensors only"):
        moe.load_model(glm)
    with pytest.raises(UserError, match="is not a folder"):
        moe.load_model(glm / "nowhere")


def to_fp8(folder, block, scales_of):
    """Random values and scales for the layers' projections. Returns them in pairs, by name."""
    pairs = {}
    for name, tensor in tensors_in(folder).items():
        if "_proj" in name and tensor.ndim > 1:
            grid = [math.ceil(size / step) for size, step in zip(tensor.shape[-2:], block, strict=True)]
            pairs[name] = (tensor.float() * 200).to(torch.float8_e4m3fn), scales_of((*tensor.shape[:-2], *grid))
    edit_tensors(
        folder, {name + end: pair[i] for name, pair in pairs.items() for i, end in enumerate(("", "_scale_inv"))}
    )
    edit_json(folder / "config.json", {"quantization_config": {"quant_method": "fp8", "weight_block_size": block}})
    return pairs


def float_scales(shape):
    return (torch.rand(shape) + 0.5) / 200


def byte_exponents(shape):
    return torch.randint(118, 121, shape, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("scales_of", "split"),
    [(float_scales, True), (byte_exponents, False), (lambda shape: float_scales(shape).to(torch.float8_e8m0fnu), True)],
)
def test_block_fp8_is_dequantised_as_transformers_does(tmp_path, scales_of, split):
    saved("deepseek_v3", tmp_path / "fp8", save_original_format=split)
    plain = shutil.copytree(tmp_path / "fp8", tmp_path / "plain")
    pairs, oracle = to_fp8(tmp_path / "fp8", [2, 2], scales_of), Fp8Dequantize(None)
    edit_tensors(plain, {name: oracle._dequantize_one(*pair, torch.float32) for name, pair in pairs.items()})
    assert_close(moe.load_model(tmp_path / "fp8")(TOKENS), opened(plain)(TOKENS).logits)
    assert_parts_agree(tmp_path / "fp8", plain)


def test_fp8_blocks_may_be_cut_short_and_an_export_is_of_the_models_dtype(tmp_path):
    """DeepSeek-V3 has 576 rows in blocks of 128, which transformers' dequantiser does not take."""
    saved("deepseek_v3", tmp_path / "fp8", torch.bfloat16)
    pairs = to_fp8(tmp_path / "fp8", [16, 32], float_scales)
    exported = tensors_in(export(tmp_path / "fp8", tmp_path / "out"))
    for name, (values, scales) in pairs.items():
        expected = values.float() * torch.kron(scales, torch.ones(16, 32))[: len(values), : values.shape[1]]
        assert torch.equal(exported[name], expected.bfloat16())
    assert opened(tmp_path / "out").dtype == torch.bfloat16

    edit_json(tmp_path / "fp8/config.json", {"quantization_config": {"quant_method": "fp8"}})
    with pytest.raises(UserError, match="is not what its quantization_config describes"):
        moe.load_model(tmp_path / "fp8")


def test_mxfp4_is_dequantised_as_transformers_does(tmp_path):
    saved("gpt_oss", packed := tmp_path / "packed", changes={"hidden_size": 64, "intermediate_size": 96})
    plain = shutil.copytree(packed, tmp_path / "plain")
    for name, (experts, inputs, outputs) in ((n, t.shape) for n, t in tensors_in(plain).items() if t.ndim == 3):
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = byte_exponents(blocks.shape[:-1]) + 2
        edit_tensors(packed, {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales})
        edit_tensors(plain, {name: convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)})
    edit_json(packed / "config.json", {"quantization_config": {"quant_method": "mxfp4"}})
    assert_close(moe.load_model(packed)(TOKENS), opened(plain)(TOKENS).logits)
    assert_parts_agree(packed, plain)
    assert_close(tensors_in(export(packed, tmp_path / "out")), tensors_in(plain), 0)


def assert_parts_agree(quantised, plain):
    """As a rank of a sharded layout reads them."""
    stored = HubModel(str(quantised))
    for name, whole in moe.load_model(plain).named_parameters():
        part = (slice(1, 4), slice(3, 11), slice(None))[: whole.ndim]
        assert torch.equal(stored.read(name, part).float(), whole[part])
