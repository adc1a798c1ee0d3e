"""The fine-tuning recipes on a tiny release, and every command on what they store."""

import json
import shutil

import peft
import pytest
import torch
from transformers import AutoTokenizer

import moe
from moe.commands.main import main
from moe.errors import UserError
from moe.runs.checkpoint.index import read_index
from moe.runs.manifest import read_manifest
from moe.runs.paths import checkpoint_path
from moe.training.launch import ranks
from tests.data.corpora import chat, chat_tokenizer, json_lines, write
from tests.hub.releases import TOKENS, edit_tensors, export, opened, read_json, saved, tensors_in
from tests.support import assert_close, read_rows, relative_error, train, without_timing

SHORT = (
    "data.seq_len=64 data.global_batch=2 optim.lr=1e-2 optim.warmup_steps=1 optim.min_lr_ratio=0.5 trainer.max_steps=4 "
    "trainer.log_every=1 trainer.val_every=1 trainer.checkpoint_every=2 trainer.accelerator=cpu logger=none"
)
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def finetune(folder, run, *overrides, recipe="finetune_lora", base="base"):
    data = [f"init_from={folder / base}", f"data.path={folder}/a.jsonl", f"data.val_path={folder}/b.jsonl"]
    main(["train", f"recipe={recipe}", *data, *SHORT.split(), f"hydra.run.dir={run}", *overrides])
    return read_rows(run)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds a `base` in bf16 whose routers have a selection bias, and a LoRA `run` on it."""
    folder = tmp_path_factory.mktemp("finetuning")
    saved("glm4_moe", folder / "base", torch.bfloat16, {"vocab_size": 600, "eos_token_id": 0})
    chat_tokenizer(folder / "base", TEMPLATE)
    for name, numbers in {"a": range(30), "b": range(30, 34)}.items():
        write(folder / f"{name}.jsonl", json_lines({"messages": chat(f"Is it {each}?", "Aye")} for each in numbers))
    finetune(folder, folder / "run")
    return folder


@pytest.fixture(scope="module")
def merged(folder):
    return opened(export(folder / "run", folder / "merged"))


def stored_names(run, step=4):
    path = checkpoint_path(run, step)
    return {name for name in read_index(path, read_manifest(path)) if not name.startswith("rng.")}


def losses(rows):
    return {f"{name} {row['step']}": row[name] for row in rows for name in ("train/loss", "val/loss")}


def test_it_learns_and_stores_only_adapters(folder):
    rows, names = read_rows(folder / "run"), stored_names(folder / "run")
    assert rows[-1]["val/loss"] < 0.8 * rows[0]["val/loss"]
    assert all("_lora_" in name for name in names) and "model.layers.1.mlp.experts.down_proj_lora_b" in names


def test_the_export_changes_only_the_adapted_matrices(folder, merged):
    assert_close(moe.load_model(folder / "run")(TOKENS), merged(TOKENS).logits)
    before, after = tensors_in(folder / "base"), tensors_in(folder / "merged")
    changed = {name for name in before if not torch.equal(before[name].float(), after[name])}
    matrices = {name for name in before if name.endswith("_proj.weight")}
    assert {name for name in matrices if ".experts." not in name} < changed <= matrices  # some experts saw no token


def test_the_adapter_is_the_merged_model_in_peft(folder, merged, tmp_path):
    out, base = export(folder / "run", tmp_path / "out", "--adapter"), opened(folder / "base", dtype=torch.float32)
    assert_close(peft.PeftModel.from_pretrained(base, out)(TOKENS).logits, merged(TOKENS).logits)
    assert read_json(out / "adapter_config.json")["base_model_name_or_path"] == str(folder / "base")
    assert AutoTokenizer.from_pretrained(out).chat_template == TEMPLATE
    for _ in ("alone", "beside a model, to which transformers would apply them"):
        with pytest.raises(UserError, match="we do not read PEFT's adapters"):
            moe.load_model(out)
        shutil.copytree(folder / "base", out, dirs_exist_ok=True)
    halved = tensors_in(export(folder / "run", tmp_path / "bf16", "--adapter", "--dtype=bfloat16"))
    assert {each.dtype for each in halved.values()} == {torch.bfloat16}


def test_eval_sample_and_plan_take_the_run(folder, merged, capsys):
    def printed(*words):
        capsys.readouterr()
        main([*map(str, words)])
        return capsys.readouterr().out

    data = ["data.format=chat", f"data.path={folder}/b.jsonl", "trainer.accelerator=cpu"]
    result = json.loads(printed("eval", folder / "run", *data, "--json"))
    assert_close(result["loss"], read_rows(folder / "run")[-1]["val/loss"])

    tokenizer = AutoTokenizer.from_pretrained(folder / "merged")
    prompt = tokenizer.apply_chat_template(chat("Is it?"), add_generation_prompt=True, return_tensors="pt")["input_ids"]
    theirs = merged.generate(prompt, do_sample=False, max_new_tokens=4)[0, prompt.shape[1] :]
    ours = printed("sample", folder / "run", "--chat", "--prompt=Is it?", "--temperature=0", "--tokens=4", "--cpu")
    assert ours == tokenizer.decode(theirs, skip_special_tokens=True) + "\n"

    assert "optimizer state" in printed("plan", f"resume={folder / 'run'}")


def test_a_resume_is_exact_and_goes_on_under_another_layout(folder, tmp_path, monkeypatch, on_ranks):
    monkeypatch.setattr(ranks, "_spawn", lambda work, config: on_ranks(2, work, config)[0])
    expected, halfway = read_rows(folder / "run"), f"resume={checkpoint_path(folder / 'run', 2)}"
    assert without_timing(finetune(folder, tmp_path / "one", halfway)) == without_timing(expected)
    rows = finetune(folder, tmp_path / "ep", halfway, "parallel=ep", "trainer.devices=2")
    assert_close(losses(rows), losses(expected))
    assert stored_names(tmp_path / "ep") == stored_names(folder / "run")
    assert_close(moe.load_model(tmp_path / "ep")(TOKENS), moe.load_model(folder / "run")(TOKENS), 1e-4)


def test_the_base_is_known_by_its_content(folder, merged, tmp_path, monkeypatch):
    run, base = folder / "run", folder / "base"
    resharded = tmp_path / "resharded"
    opened(base, dtype=torch.float32).save_pretrained(resharded, max_shard_size="30KB")
    shutil.move(base, kept := tmp_path / "kept")
    try:
        with pytest.raises(UserError, match=r"(?s)their base .* cannot be used.*MOE_LORA_BASE=FOLDER"):
            moe.load_model(run)
        assert tensors_in(export(run, tmp_path / "adapter", "--adapter"))

        shutil.copytree(kept, base)
        norm = tensors_in(base)["model.norm.weight"].clone()
        norm[0] *= 1.01
        edit_tensors(base, {"model.norm.weight": norm})
        again = ["train", f"resume={checkpoint_path(run, 2)}", f"hydra.run.dir={tmp_path / 'again'}"]
        with pytest.raises(SystemExit, match="has other weights than the adapters were trained on"):
            main(again)

        monkeypatch.setenv("MOE_LORA_BASE", str(resharded))
        assert_close(moe.load_model(run)(TOKENS), merged(TOKENS).logits)
        main(again)
        assert losses(read_rows(tmp_path / "again")) == losses(read_rows(run))
    finally:
        shutil.rmtree(base, ignore_errors=True)
        shutil.move(kept, base)


def test_a_lora_run_is_the_base_of_another_with_a_router_that_trains(folder, merged, tmp_path, capsys):
    finetune(folder, tmp_path / "run", "lora.unfreeze=router", "balance=bias", "trainer.max_steps=1", base="run")
    whole = {name for name in stored_names(tmp_path / "run", 1) if name.startswith("model.") and "_lora_" not in name}
    assert whole == {f"model.layers.1.mlp.router.{name}" for name in ("gate.weight", "selection_bias")}
    out, ours = export(tmp_path / "run", tmp_path / "out", "--adapter"), moe.load_model(tmp_path / "run")(TOKENS)
    assert f"moe export {checkpoint_path(folder / 'run', 4)}" in capsys.readouterr().out
    assert_close(peft.PeftModel.from_pretrained(opened(folder / "merged"), out)(TOKENS).logits, ours)
    assert relative_error(merged(TOKENS).logits, ours) > 0.01


def test_full_fine_tuning_starts_at_the_same_loss_and_trains_every_weight(folder, tmp_path):
    (row,) = finetune(folder, tmp_path / "run", "trainer.max_steps=1", recipe="finetune")
    assert_close(row["train/loss"], read_rows(folder / "run")[0]["train/loss"])
    before, after = tensors_in(folder / "base"), tensors_in(export(tmp_path / "run", tmp_path / "out"))
    same = {name for name in before if torch.equal(before[name].float(), after[name]) and ".experts." not in name}
    assert same == {"model.layers.1.mlp.gate.e_score_correction_bias"}
    for source in (tmp_path / "run", folder / "base"):
        with pytest.raises(SystemExit, match="holds no adapters"):
            export(source, tmp_path / "adapter", "--adapter")


def test_a_run_without_a_base_stores_its_frozen_weights(tmp_path):
    train(tmp_path / "run", "lora.rank=2", "trainer.max_steps=1")
    out = export(tmp_path / "run", tmp_path / "out")
    assert_close(opened(out)(TOKENS).logits, moe.load_model(tmp_path / "run")(TOKENS))
    with pytest.raises(SystemExit, match="random weights"):
        export(tmp_path / "run", tmp_path / "adapter", "--adapter")
