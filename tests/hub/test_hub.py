"""Hugging Face checkpoints in and out, against tiny random transformers models."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import moe
from moe.commands.hydra_app import compose
from moe.commands.main import main
from moe.data.corpus import load_corpus
from moe.data.stream import TokenStream
from moe.errors import UserError
from moe.hub import writing
from moe.hub.families import FAMILIES, read_config
from moe.training import run
from moe.training.launch.console import configure_console
from moe.training.launch.devices import resolve_device
from tests.support import SMALL, assert_close, read_rows, train

SIZES = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"vocab_size": 260, "intermediate_size": 36, "num_experts_per_tok": 3, "eos_token_id": 2, "pad_token_id": None}
SIGMOID = {
    "n_routed_experts": 12,
    "moe_intermediate_size": 20,
    "first_k_dense_replace": 1,
    "n_group": 3,
    "topk_group": 2,
}
LATENT = SIGMOID | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 14,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 6,
    "v_head_dim": 10,
}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 64}
VARIANTS = {
    "glm4_moe": SIGMOID | {"head_dim": 16, "use_qk_norm": True, "attention_bias": True, "routed_scaling_factor": 2.5},
    "glm4_moe unshared": SIGMOID | {"n_shared_experts": 0, "norm_topk_prob": False},
    "deepseek_v3": LATENT | {"q_lora_rank": 18, "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    "deepseek_v3 plain": LATENT | {"q_lora_rank": None, "rope_interleave": False, "rms_norm_eps": 1e-3},
    "qwen3_moe": {"num_experts": 6, "moe_intermediate_size": 20, "head_dim": 16, "norm_topk_prob": True},
    "qwen3_moe stretched": {
        "num_experts": 6,
        "moe_intermediate_size": 20,
        "mlp_only_layers": [0],
        "rope_parameters": YARN,
    },
    "mixtral": {"num_local_experts": 6},
    "olmoe": {"num_experts": 6},
}
TOKENS = torch.randint(256, (2, 23), generator=torch.Generator().manual_seed(0))
SHORT = [override for override in SMALL if not override.startswith(("model.", "moe."))]


def saved(variant, folder, dtype=torch.float32, **options):
    config = AutoConfig.for_model(variant.split()[0], **json.loads(json.dumps(SIZES | VARIANTS[variant])))
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, tensor in model.state_dict().items():
        tensor.normal_(mean=1.0 if "norm" in name else 0.0, std=0.15)
    model.to(dtype).save_pretrained(folder, **options)
    return model.eval()


def opened(folder):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, experts_implementation="eager"
    )
    assert not any(report.values())
    return model


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def export(source, out, *options):
    main(["export", str(source), str(out), *options])
    return out


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("variant", VARIANTS)
def test_our_logits_are_theirs(tmp_path, variant, stacked):
    theirs = saved(variant, tmp_path, save_original_format=not stacked, max_shard_size="1GB" if stacked else "30KB")
    ours = moe.load_model(tmp_path)
    assert not ours.training
    assert_close(ours(TOKENS), theirs(TOKENS).logits)


@pytest.mark.parametrize("variant", VARIANTS)
def test_import_then_export_returns_the_same_tensors(tmp_path, variant, monkeypatch):
    monkeypatch.setattr(writing, "SHARD_BYTES", 40_000)
    saved(variant, tmp_path / "in", torch.bfloat16)
    before, after = tensors_in(tmp_path / "in"), tensors_in(export(tmp_path / "in", tmp_path / "out"))
    assert before.keys() == after.keys() and len(list(tmp_path.glob("out/*.safetensors"))) > 1
    assert all(torch.equal(tensor, after[name]) for name, tensor in before.items())
    assert after["lm_head.weight"].dtype == torch.bfloat16
    assert torch.equal(opened(tmp_path / "out")(TOKENS).logits, opened(tmp_path / "in")(TOKENS).logits)


@pytest.mark.parametrize("variant", FAMILIES)
def test_training_goes_on_from_a_checkpoint_at_ep_2_and_exports(on_ranks, tmp_path, variant):
    theirs, job = saved(variant, tmp_path / "in"), run.Job(tmp_path / "run", [])
    ranks = 4 if variant == "olmoe" else 2  # the experts' matrices are then cut by rows as well
    layout = ["parallel=ep", "parallel.ep=2", f"trainer.devices={ranks}", "trainer.max_steps=2"]
    config = resolve_device(compose([*SHORT, f"init_from={tmp_path / 'in'}", *layout]))
    on_ranks(ranks, run.train, job, config)

    alone = compose(SHORT)
    batch = TokenStream(load_corpus(alone.data), alone).batch(1)
    their_loss = F.cross_entropy(theirs(batch.inputs).logits.mT, batch.targets)
    assert_close(read_rows(job.folder)[0]["train/loss"], their_loss)
    exported = opened(export(job.folder, tmp_path / "out"))
    assert exported.config.model_type == variant and not torch.equal(exported.lm_head.weight, theirs.lm_head.weight)
    assert_close(moe.load_model(job.folder)(TOKENS), exported(TOKENS).logits)


def test_a_default_run_exports_with_its_tokenizer_and_continues(tmp_path):
    rows = train(tmp_path / "run")
    out = export(tmp_path / "run", tmp_path / "out")
    ids = AutoTokenizer.from_pretrained(out)("def é():\n", return_tensors="pt").input_ids
    assert ids.tolist() == [list("def é():\n".encode())]
    assert_close(moe.load_model(tmp_path / "run/checkpoints/step-00000004")(ids), opened(out)(ids).logits)

    halved = tensors_in(export(tmp_path / "run", tmp_path / "bf16", "--dtype=bfloat16"))
    assert {(name.endswith("correction_bias"), each.dtype) for name, each in halved.items()} == {
        (False, torch.bfloat16),
        (True, torch.float32),
    }
    for source in ("run", "out"):
        still = [
            "recipe=continue_pretraining",
            "optim.lr=0",
            "balance=none",
            "trainer.max_steps=1",
            "data.global_batch=8",
        ]
        (row,) = train(tmp_path / f"from-{source}", *still, "data.micro_batch=8", f"init_from={tmp_path / source}")
        assert_close(row["val/loss"], rows[-1]["val/loss"])


def test_the_checkpoints_tokenizer_is_used_and_outlives_its_file(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    saved("mixtral", tmp_path / "in")
    words = Tokenizer(models.WordLevel({"?": 0, "</s>": 1, "def": 2, "return": 3}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing("</s> $A", special_tokens=[("</s>", 1)])
    words.save(str(tmp_path / "in/tokenizer.json"))
    (tmp_path / "text.txt").write_text("def return other " * 100)
    train(tmp_path / "run", f"init_from={tmp_path / 'in'}", f"data.path={tmp_path / 'text.txt'}")
    shutil.rmtree(tmp_path / "in")
    out = export(tmp_path / "run", tmp_path / "out")
    assert (
        AutoTokenizer.from_pretrained(out)("return def").input_ids == [1, 3, 2] and opened(out).config.eos_token_id == 1
    )


def test_the_architecture_is_the_checkpoints_and_the_balance_the_users(tmp_path, capsys):
    saved("mixtral", tmp_path)
    configure_console()
    config = compose([f"init_from={tmp_path}", "model.hidden=32", "model.recompute=true", "balance.z_coeff=0.5"])
    assert (config.model.hidden, config.router.score, config.moe.num_experts, config.model.recompute) == (
        48,
        "softmax",
        6,
        True,
    )
    assert (config.balance.z_coeff, config.balance.bias_rate, config.balance.aux_coeff) == (0.5, 0, 0.01)
    assert compose([f"init_from={tmp_path}", "balance=bias"]).balance.bias_rate == 1e-3
    output = capsys.readouterr().out
    assert "model.hidden=32 is ignored" in output and "rules out `moe export`" in output


def test_a_hub_id_fetches_the_config_before_the_weights(tmp_path, monkeypatch):
    theirs, asked = saved("olmoe", tmp_path), []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda name, allow_patterns: asked.append(allow_patterns) or tmp_path
    )
    assert compose(["init_from=owner/model"]).moe.num_experts == 6 and "safetensors" not in str(asked)
    assert_close(moe.load_model("owner/model")(TOKENS), theirs(TOKENS).logits)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_keys_left_out_of_a_config_get_transformers_defaults(model_type):
    full = AutoConfig.for_model(model_type, hidden_size=384 * 4).to_dict()
    sparse = {
        key: value for key, value in full.items() if key not in (*FAMILIES[model_type].defaults, "rope_parameters")
    }
    ours, theirs = read_config(sparse), read_config(full)
    assert ours.model.num_kv_heads == theirs.model.num_kv_heads
    ours.model.kv_heads = theirs.model.kv_heads
    assert ours == theirs


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("glm")
    saved("glm4_moe", folder)
    return folder


@pytest.fixture
def glm(original, tmp_path):
    return shutil.copytree(original, tmp_path / "glm")


def edit_tensors(folder, changes):
    tensors = {name: tensor.clone() for name, tensor in (tensors_in(folder) | changes).items() if tensor is not None}
    save_file(tensors, folder / "model.safetensors")


def test_multi_token_prediction_is_reported(glm, capsys):
    edit_tensors(glm, {"model.layers.2.eh_proj.weight": torch.ones(3)})
    assert "model.layers.2.eh_proj.weight" not in tensors_in(export(glm, glm.parent / "out"))
    assert "multi-token prediction is not trained: model.layers.2.eh_proj.weight" in capsys.readouterr().out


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
        train(glm.parent / "run", f"init_from={glm}")
    assert not (glm.parent / "run").exists()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"quantization_config": {"quant_method": "fp8"}}, "quantised"),
        ({"model_type": "llama"}, "model_type=llama is unknown"),
        ({"hidden_act": "gelu"}, "hidden_act=gelu"),
        ({"tie_word_embeddings": True}, "tie_word_embeddings=True"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "only plain YaRN"),
        ({"model_type": "mixtral", "attention_bias": False, "sliding_window": 16}, "sliding_window=16"),
        ({"model_type": "olmoe", "clip_qkv": 8.0}, "clip_qkv=8.0"),
    ],
)
def test_configs_that_would_compute_something_else_are_refused(glm, changes, words):
    (glm / "config.json").write_text(json.dumps(json.loads((glm / "config.json").read_text()) | changes))
    with pytest.raises(UserError, match=words):
        moe.load_model(glm)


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


MIXTRAL_BLOCK = "moe=mixtral model.qk_norm=none model.qkv_bias=false model.rotary_fraction=1 model.dense_layers=0"


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("router=sqrtsoftplus", "router.score=sqrtsoftplus"),
        ("topk.groups=2 topk.group_score_top=3", "glm4_moe, cannot express:\n  topk.group_score_top=3"),
        ("moe.activation=geglu", "moe.activation=geglu"),
        (f"{MIXTRAL_BLOCK} router.scale=2", "mixtral, cannot express:\n  router.scale=2.0"),
        (f"{MIXTRAL_BLOCK} balance=bias", "mixtral has no selection bias"),
    ],
)
def test_what_the_target_cannot_express_is_refused(tmp_path, overrides, words):
    train(tmp_path / "run", "trainer.max_steps=1", *overrides.split())
    with pytest.raises(SystemExit, match=words):
        export(tmp_path / "run", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_an_export_overwrites_nothing(glm):
    with pytest.raises(SystemExit, match="exists"):
        export(glm, glm)
