"""Training's and `moe eval`'s losses on packed text and chats, against transformers on each piece alone."""

import contextlib
import io
import json
import math
import re
import shutil
from html import unescape

import numpy as np
import pyarrow.parquet
import pytest
import tokenizers
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from moe.commands.main import main
from moe.evaluate.page import typical_tokens
from moe.training.launch import ranks
from tests.data.corpora import chat, chat_tokenizer, json_lines, write
from tests.support import assert_close, train

TEXTS = [
    "<script>alert(1)</script> &amp; \x1b[31m",
    "x",
    "日本語 é 😀 and the end",
    "def parse(self, args):\n\treturn 1" + " and more" * 15,
]
CHATS = [chat("Hi", "Hello there", "Well?", "Yes"), chat("é?", "日本"), chat("One more", "Done.")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With a run whose large weights make every token's context matter, and its export."""
    folder = tmp_path_factory.mktemp("eval")
    write(folder / "text.jsonl", json_lines({"text": text} for text in TEXTS))
    write(folder / "chats.jsonl", json_lines({"messages": each} for each in CHATS))
    spec = chat_tokenizer(folder / "tokenizer")
    data = [f"data.{key}={folder}/text.jsonl" for key in ("path", "val_path")]
    train(folder / "run", *data, f"data.tokenizer={spec}", "model.init_std=0.2", "trainer.max_steps=1")
    main(["export", str(folder / "run"), str(folder / "hf")])
    return folder


@pytest.fixture(scope="module")
def oracle(folder):
    return AutoModelForCausalLM.from_pretrained(folder / "hf"), AutoTokenizer.from_pretrained(folder / "hf")


@pytest.fixture(scope="module")
def expected(oracle):
    """Each counted token's loss, by format."""
    model, tokenizer = oracle

    @torch.no_grad()
    def losses(ids):
        return F.cross_entropy(model(torch.tensor([ids])).logits[0, :-1], torch.tensor(ids[1:]), reduction="none")

    documents = [[*tokenizer(text).input_ids, tokenizer.eos_token_id] for text in TEXTS]
    documents[-1].pop()  # the token lies between documents
    answers = []
    for messages in CHATS:
        ids = tokenizer.apply_chat_template(messages, return_dict=False)
        for at in range(1, len(messages), 2):
            before = tokenizer.apply_chat_template(messages[:at], tokenize=False) + "<s>assistant\n"
            start, stop = (len(tokenizer(before + more).input_ids) for more in ("", messages[at]["content"] + "</s>"))
            answers.append(losses(ids)[start - 1 : stop - 1])
    return {"text": torch.cat(list(map(losses, documents))), "chat": torch.cat(answers)}


def both(folder):
    keys = [f"text.path={folder}/text.jsonl", f"chat.path={folder}/chats.jsonl", "chat.format=chat"]
    return [*(f"+data.mix.{key}" for key in keys), "data.document_mask=true"]


def evaluate(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main(["eval", *map(str, arguments), "trainer.accelerator=cpu", "--json"])
    return json.loads(output.getvalue())


@pytest.fixture(scope="module")
def results(folder):
    files = ["--experts", folder / "experts.parquet", "--page", folder / "page.html"]
    return evaluate(folder / "hf", *both(folder), "data.seq_len=128", *files)


def test_packed_documents_and_chats_score_as_each_alone(results, expected, oracle):
    given = sum(len(oracle[1].tokenize(text)[0]) for text in TEXTS)  # a document's first token is not predicted
    sizes = {"text": len("".join(TEXTS).encode()) - given, "chat": len("Hello thereYes日本Done.".encode())}
    for name, losses in expected.items():
        source = results["sources"][name]
        assert source["tokens"] == len(losses)
        assert_close(source["loss"], losses.mean())
        assert_close(source["bits_per_byte"], losses.sum() / math.log(2) / sizes[name])
    assert_close(results["loss"], torch.cat(list(expected.values())).mean())


def test_a_training_step_has_that_loss_too(folder, expected, tmp_path):
    length = len(expected["text"]) + len(TEXTS) - 1  # so that the text is one whole sequence, and the chats fit in one
    held_out = [f"+data.mix.text.val_path={folder}/text.jsonl", f"+data.mix.chat.val_path={folder}/chats.jsonl"]
    sizes = [f"data.seq_len={length}", "data.global_batch=2", "data.micro_batch=1", "trainer.max_steps=1"]
    (row,) = train(tmp_path, f"init_from={folder}/hf", *both(folder), *held_out, *sizes, "model.recompute=true")
    assert_close(row["train/loss"], torch.cat(list(expected.values())).mean())


def test_a_model_that_is_served_with_a_first_token_is_trained_and_scored_with_it(folder, oracle, tmp_path):
    served = shutil.copytree(folder / "hf", tmp_path / "hf")
    library = tokenizers.Tokenizer.from_file(str(served / "tokenizer.json"))
    library.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    library.save(str(served / "tokenizer.json"))
    ids = torch.tensor([AutoTokenizer.from_pretrained(served)(TEXTS[0]).input_ids])
    loss, path = oracle[0](ids, labels=ids).loss, write(tmp_path / "a.txt", TEXTS[0])
    run = [f"init_from={served}", f"data.path={path}", f"data.val_path={path}", f"data.seq_len={ids.numel() - 1}"]
    assert ids[0, 0] == 1
    assert_close(train(tmp_path / "run", *run, "trainer.max_steps=1")[0]["train/loss"], loss)
    assert_close(evaluate(served, f"data.path={path}", "data.seq_len=64")["loss"], loss)


def test_the_experts_are_those_of_transformers(folder, results, oracle):
    model, tokenizer = oracle
    table = pyarrow.parquet.read_table(folder / "experts.parquet").to_pylist()
    rows = [row for row in table if row["source"] == "text"]
    ids, chosen = tokenizer(TEXTS[0]).input_ids, []
    gates = [layer.mlp.gate for layer in model.model.layers if hasattr(layer.mlp, "gate")]
    hooks = [gate.register_forward_hook(lambda _, __, output: chosen.append(output[-1])) for gate in gates]
    model(torch.tensor([ids]))
    for hook in hooks:
        hook.remove()
    first = rows[: len(ids)]
    assert [row["token"] for row in first] == ids and "".join(row["piece"] for row in first) == TEXTS[0]
    assert np.sort([row["experts"] for row in first]).tolist() == torch.stack(chosen, 1).sort().values.tolist()
    assert_close(np.mean([row["loss"] for row in table if row["loss"] is not None]), results["loss"])
    assert len(table) - len(rows) == sum(len(tokenizer.apply_chat_template(each, return_dict=False)) for each in CHATS)


def test_the_text_stays_text_on_the_page(folder, results):
    page = (folder / "page.html").read_text(encoding="utf-8")
    assert not re.search("<script|\x1b|https?:", page)
    shown = unescape("".join(re.findall(r'<span style="--0[^>]*>([^<]*)</span>', page)))
    assert "<script>alert(1)</script> &amp; \\x1b[31m</s>x</s>日本語 é 😀" in shown


def test_a_typical_token_is_not_merely_a_common_one():
    tokens, experts = np.array([7] * 20 + [3] * 3), np.array([0] * 4 + [1] * 16 + [0] * 3)
    assert typical_tokens(tokens, experts, 0) == [3, 7]


def test_two_ranks_score_a_run_as_one_does(folder, tmp_path, monkeypatch, on_ranks):
    monkeypatch.setattr(ranks, "_spawn", lambda work, config: on_ranks(2, work, config)[0])
    arguments = [folder / "run", f"data.path={folder}/text.jsonl", "data.micro_batch=1", "--experts"]
    one = evaluate(*arguments, tmp_path / "1.parquet")
    two = evaluate(*arguments, tmp_path / "2.parquet", "parallel=ep", "trainer.devices=2")
    assert one["seq_len"] == 16 < one["tokens"] == two["tokens"]
    assert_close(*({key: each[key] for key in ("loss", "bits_per_byte", "max_violation")} for each in (two, one)))
    tables = [
        pyarrow.parquet.read_table(tmp_path / f"{count}.parquet", columns=["token", "experts"]) for count in (1, 2)
    ]
    assert tables[0] == tables[1] and len(tables[0]) == one["tokens"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("{run}", "Add data.path"),
        ("data.path=a.txt", "takes the model first"),
        ("{run} data.path=a.txt data.max_val_tokens=9", "means nothing"),
        ("{run} data.path=a.txt --page a.txt", "must end in .html"),
        ("{run} data.path=missing.txt", "cannot read missing.txt"),
    ],
)
def test_mistakes(folder, arguments, words):
    with pytest.raises(SystemExit, match=words):
        main(["eval", *arguments.format(run=folder / "run").split()])


def test_any_micro_batch_will_do_and_another_tokenizer_gets_a_warning(folder, capsys):
    def scored(*overrides):
        main(["eval", str(folder / "run"), f"data.path={folder}/text.jsonl", "--json", *overrides])
        output = capsys.readouterr()
        return json.loads(output.out)["loss"], "is not the tokenizer of" in output.err

    (plain, _), (typed, warned) = scored(), scored("data.micro_batch=11", f"data.tokenizer={folder}/tokenizer")
    assert_close(typed, plain)
    assert not warned and scored("data.tokenizer=bytes")[1]
