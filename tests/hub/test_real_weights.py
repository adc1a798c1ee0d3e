"""Two released models against transformers in fp32. They are 3 GB to download, and need 8 GB of memory."""

import gc
import inspect
import json
import textwrap

import pytest
import torch
from transformers import AutoTokenizer

import moe
from moe.commands.main import main
from tests.hub.releases import GRANITE, SMOL, downloads, opened
from tests.support import assert_close, read_rows, relative_error

pytestmark = downloads

TEXT, QUESTION, LONGEST = inspect.getsource(textwrap)[:1000], "Name the capital of France in one short sentence.", 64


@pytest.fixture(autouse=True)
def one_model_at_a_time():
    yield
    gc.collect()


def assert_same_logits(actual, expected):
    print(f"Relative error of the logits: {relative_error(actual, expected):.1e}")
    assert_close(actual, expected, 1e-4)


@pytest.fixture(scope="module")
@torch.no_grad()
def granite():
    """What transformers computes."""
    model, tokenizer = opened(GRANITE, dtype=torch.float32), AutoTokenizer.from_pretrained(GRANITE)
    ids = tokenizer(TEXT, return_tensors="pt").input_ids
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": QUESTION}], add_generation_prompt=True, return_tensors="pt"
    )
    answer = model.generate(**chat, max_new_tokens=LONGEST, do_sample=False)[0, chat["input_ids"].shape[1] :]
    assert answer[-1] == tokenizer.eos_token_id
    return {"ids": ids, "answer": tokenizer.decode(answer[:-1]), **model(ids, labels=ids, use_cache=False)}


@torch.no_grad()
def test_granites_logits(granite):
    assert_same_logits(moe.load_model(GRANITE)(granite["ids"]), granite["logits"])


def test_granites_loss(granite, tmp_path, capsys):
    (path := tmp_path / "text.txt").write_text(TEXT)
    sizes = [f"data.seq_len={granite['ids'].numel()}", "data.micro_batch=1"]
    main(["eval", GRANITE, f"data.path={path}", *sizes, "trainer.accelerator=cpu", "--json"])
    loss = json.loads(capsys.readouterr().out)["loss"]
    print(f"Loss: {loss:.6f}, and in transformers {granite['loss']:.6f}")
    assert_close(loss, granite["loss"])


def test_granites_greedy_answer(granite, capsys):
    main(["sample", GRANITE, "--chat", "--prompt", QUESTION, "--temperature=0", f"--tokens={LONGEST}", "--cpu"])
    assert capsys.readouterr().out == granite["answer"] + "\n" and "Paris" in granite["answer"]
    print(granite["answer"])


def test_smollm_upcycled_has_the_dense_logits_and_then_trains(tmp_path):
    out, path = tmp_path / "moe", tmp_path / "text.txt"
    main(["upcycle", SMOL, str(out), "--experts=8", "--k=4", "--granularity=4"])
    ids = AutoTokenizer.from_pretrained(out)(TEXT, return_tensors="pt").input_ids
    assert ids[0].tolist() == AutoTokenizer.from_pretrained(SMOL)(TEXT).input_ids
    with torch.no_grad():
        dense = opened(SMOL, dtype=torch.float32)(ids, labels=ids)
        assert_same_logits(opened(out, dtype=torch.float32)(ids).logits, dense.logits)
        assert_same_logits(moe.load_model(out)(ids), dense.logits)

    path.write_text(TEXT)
    data = [f"data.path={path}", f"data.val_path={path}", f"data.seq_len={ids.numel() - 1}", "data.global_batch=1"]
    steps = ["trainer.max_steps=3", "trainer.log_every=1", "optim.warmup_steps=0", "optim.lr=5e-5"]
    plain = ["trainer.accelerator=cpu", "trainer.checkpoint=none", "logger=none", f"hydra.run.dir={tmp_path}/run"]
    main(["train", f"init_from={out}", *data, "data.micro_batch=1", *steps, *plain])
    rows = read_rows(tmp_path / "run")
    print(f"Loss: {dense.loss:.4f} dense, and {rows[-1]['val/loss']:.4f} after {len(rows)} steps on that text")
    assert_close(rows[0]["train/loss"], dense.loss)
    assert rows[-1]["val/loss"] < dense.loss - 0.2
