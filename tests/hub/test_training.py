"""Training from a Hugging Face checkpoint, and exporting a run."""

import shutil

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoTokenizer

import moe
from moe.commands.hydra_app import compose
from moe.data.corpus import load_corpus
from moe.data.stream import TokenStream
from moe.errors import UserError
from moe.hub.families import FAMILIES, write_config
from moe.training import run
from moe.training.launch.console import configure_console
from moe.training.launch.devices import resolve_device
from tests.hub.releases import TOKENS, export, opened, saved, tensors_in
from tests.support import ROOT, SMALL, assert_close, read_rows, train

SHORT = [override for override in SMALL if not override.startswith(("model.", "moe."))]
BYTES = "data.tokenizer=bytes"


@pytest.mark.parametrize("variant", FAMILIES)
def test_training_goes_on_from_a_checkpoint_on_several_ranks_and_exports(on_ranks, tmp_path, variant):
    theirs, job = saved(variant, tmp_path / "in"), run.Job(tmp_path / "run", [])
    ranks = 4 if variant in ("olmoe", "gpt_oss") else 2  # the experts' matrices are then cut by rows as well
    layout = ["parallel=fsdp"] if variant in ("llama", "qwen2", "qwen3") else ["parallel=ep", "parallel.ep=2"]
    layout += [f"trainer.devices={ranks}", "trainer.max_steps=2"]
    config = resolve_device(compose([*SHORT, BYTES, f"init_from={tmp_path / 'in'}", *layout]))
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

    saved("mixtral", tmp_path / "in", changes={"eos_token_id": None})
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
    config = compose([BYTES, f"init_from={tmp_path}", "model.hidden=32", "model.recompute=true", "balance.z_coeff=0.5"])
    assert (config.model.hidden, config.router.score, config.moe.num_experts, config.model.recompute) == (
        48,
        "softmax",
        6,
        True,
    )
    assert (config.balance.z_coeff, config.balance.bias_rate, config.balance.aux_coeff) == (0.5, 0, 0.01)
    assert compose([BYTES, f"init_from={tmp_path}", "balance=bias"]).balance.bias_rate == 1e-3
    output = capsys.readouterr().out
    assert "model.hidden=32 is ignored" in output and "rules out `moe export`" in output


def test_a_model_without_a_tokenizer_is_not_trained_on_bytes_unasked(tmp_path):
    saved("mixtral", tmp_path / "in")
    with pytest.raises(SystemExit, match=r"has no tokenizer\.json\. Set data\.tokenizer"):
        train(tmp_path / "run", f"init_from={tmp_path / 'in'}")
    with pytest.raises(UserError, match="dense=true cannot start from"):
        compose([BYTES, f"init_from={tmp_path / 'in'}", "model.dense=true"])


@pytest.mark.parametrize(
    ("overrides", "model_type"),
    [
        ("recipe=shakespeare", "qwen3_moe"),
        ("recipe=shakespeare model.mtp_depth=1 model.tie_embeddings=true", "qwen3_moe"),
        ("recipe=shakespeare model.dense=true", "qwen3"),
        ("model.dense=true model.dense_layers=0", "glm4_moe"),
    ],
)
def test_runs_from_scratch_export(tmp_path, overrides, model_type):
    """Qwen3 has a bias on all of the attention's projections or on none, and no multi-token prediction."""
    train(tmp_path / "run", "trainer.max_steps=2", "optim.warmup_steps=0", *overrides.split())
    exported = opened(export(tmp_path / "run", tmp_path / "out"))
    assert exported.config.model_type == model_type and exported.model.layers[0].self_attn.q_proj.bias.any()
    assert_close(exported(TOKENS).logits, moe.load_model(tmp_path / "run")(TOKENS))


@pytest.mark.parametrize("recipe", sorted(path.stem for path in ROOT.glob("recipes/sweep_*.yaml")))
def test_the_model_of_each_sweep_has_a_family(recipe):
    """No family limits a softmax router to groups, so of that sweep only the runs that keep every group export."""
    unlimited = ["topk.keep_groups=4"] if recipe == "sweep_groups" else []
    assert write_config(compose([f"recipe={recipe}", "model.vocab_size=256", *unlimited]))["model_type"] in FAMILIES


MIXTRAL_BLOCK = "moe=mixtral model.qk_norm=none model.qkv_bias=false model.rotary_fraction=1 model.dense_layers=0"


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("router=sqrtsoftplus", "router.score=sqrtsoftplus"),
        ("topk.groups=2 topk.group_score_top=3", "glm4_moe, cannot express:\n  topk.group_score_top=3"),
        ("model.attention_sinks=true model.logit_scale=0.5", "attention_sinks=True .*\n  model.logit_scale=0.5"),
        ("model.dense=true", r"its MLPs have the widths \["),
        (f"{MIXTRAL_BLOCK} router.scale=2", "mixtral, cannot express:\n  router.scale=2.0"),
    ],
)
def test_what_no_family_can_express_is_refused(overrides, words):
    with pytest.raises(UserError, match=words):
        write_config(compose([*SMALL, "model.vocab_size=256", *overrides.split()]))


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("moe.activation=geglu", "moe.activation=geglu"),
        (f"{MIXTRAL_BLOCK} balance=bias", "mixtral has no selection bias"),
    ],
)
def test_a_refused_export_leaves_nothing(tmp_path, overrides, words):
    train(tmp_path / "run", "trainer.max_steps=1", *overrides.split())
    with pytest.raises(SystemExit, match=words):
        export(tmp_path / "run", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_an_export_overwrites_nothing(tmp_path):
    saved("llama", tmp_path)
    with pytest.raises(SystemExit, match="exists"):
        export(tmp_path, tmp_path)
