"""Weighted mixes and stages: first the order alone, then whole runs."""

import json
import random
import shutil
from collections import Counter

import pytest
import torch

from moe.commands.hydra_app import compose
from moe.commands.main import main
from moe.data.corpus import load_corpus
from moe.data.mixing import Interleaving
from moe.data.stream import TokenStream
from moe.errors import UserError
from moe.training import data as data_module
from moe.training.launch import ranks
from tests.data.corpora import PROSE, train_tokenizer, write
from tests.data.test_token_files import pack
from tests.support import SMALL, assert_close, train, without_timing

WEIGHTS = {
    "3 to 1": [3, 1],
    "one large and many small": [199, *[1] * 199],
    "Fibonacci": [1, 1, 2, 3, 5, 8, 13, 21, 34, 55],
    "uneven": [random.Random(seed).random() ** 4 for seed in range(40)],
    "with an idle one": [0.2, 0, 0.7],
}


@pytest.mark.parametrize("weights", WEIGHTS.values(), ids=WEIGHTS)
def test_shares_hold_at_every_position(weights):
    order, taken, total = Interleaving(weights), [0] * len(weights), sum(weights)
    for position in range(600):
        source, before = order.locate(position)
        assert before == taken[source]
        taken[source] += 1
        assert order.counts(position + 1) == taken
        error = max(abs(count - (position + 1) * weight / total) for count, weight in zip(taken, weights, strict=True))
        assert error <= (0.5 if len(weights) <= 3 else 1.7)


def test_the_order_is_the_one_that_checkpoints_rely_on():
    for weights in ([3, 1, 2], [0.3, 0.1, 0.2]):
        assert [Interleaving(weights).locate(position)[0] for position in range(6)] == [2, 0, 1, 0, 2, 0]
    assert Interleaving([3, 1]).locate(4 * 10**17 + 2) == (1, 10**17)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mix")
    write(folder / "web.jsonl", "".join(json.dumps({"text": PROSE[at : at + 70]}) + "\n" for at in range(0, 3500, 70)))
    write(folder / "ids.bin", pack(range(128, 250)))  # no byte of the other is that large
    write(folder / "held out.txt", "The quick brown fox. " * 3)
    return folder


def mix(files, web=3, ids=1):
    keys = {"web.path": files / "web.jsonl", "web.weight": web, "ids.path": files / "ids.bin", "ids.weight": ids}
    return [f"+data.mix.{key}={value}" for key, value in keys.items()]


def stream_of(*overrides, rank=0):
    config = compose([*SMALL, "trainer.max_steps=6", *overrides])
    return TokenStream(load_corpus(config.data), config, rank)


def test_each_source_has_its_own_epochs_and_held_out_part(files):
    stream = stream_of(*mix(files), f"+data.mix.web.val_path={files / 'held out.txt'}")
    starts = [[row[0] for row in batch.inputs.tolist() if 128 <= row[0] < 255] for batch in stream]
    assert list(map(len, starts)) == [2] * 6
    epochs = [sorted(start for step in part for start in step) for part in (starts[:3], starts[3:])]
    assert epochs == [list(range(128, 224, 16))] * 2
    (batch,) = stream.validation()
    held_out = [batch.targets[batch.mask & (batch.sources[:, None] == source)].tolist() for source in (0, 1)]
    assert held_out == [list(range(238, 250)), list((files / "held out.txt").read_bytes()[1:])]


def test_a_mix_of_one_is_that_corpus_and_the_order_of_the_keys_is_nothing(files):
    def inputs(*overrides):
        return torch.cat([batch.inputs for batch in stream_of(*overrides)]).tolist()

    assert inputs(f"+data.mix.web.path={files}/web.jsonl") == inputs(f"data.path={files}/web.jsonl")
    assert inputs(*mix(files)) == inputs(*reversed(mix(files, 0.75, 0.25)))


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("+data.mix.a.weight=1", r"data\.mix\.a names no files"),
        ("+data.mix.a=x", r"\+data\.mix\.a\.path"),
        ("+data.mix.a.path=x +data.mix.a.wieght=1", r"data\.mix\.a\.wieght is unknown"),
        ("+data.mix.a.path=x +data.mix.a.weight=-1", r"data\.mix\.a\.weight=-1"),
        ("+data.mix.a.path=x +data.mix.a.weight=much", r"data\.mix\.a\.weight=much"),
        ("+data.mix.a.path=x +data.mix.a.weight=0", "Every weight"),
        ("+data.mix.a.path=x +data.mix.a.weight=0.3 +data.mix.b.path=y", r"data\.mix\.b has no weight"),
        ("+data.mix.a.path=x data.path=y", r"data\.path=y cannot be set beside data\.mix"),
        ("+data.mix.a.path=2025.10", r"data\.mix\.a\.path: cannot read 2025\.10"),
    ],
)
def test_mistakes(overrides, words):
    with pytest.raises(UserError, match=words):
        load_corpus(compose(overrides.split()).data)


@pytest.fixture(scope="module")
def run(files):
    """Its folder, its overrides and its rows."""
    overrides = [*mix(files), "data.document_mask=true", "trainer.checkpoint_every=2", "trainer.val_every=2"]
    return files / "run", overrides, train(files / "run", *overrides)


def halfway(run):
    return f"resume={run[0]}/checkpoints/step-00000002"


def test_tokens_and_losses_are_logged_by_source(run):
    rows = run[2]
    assert [(row["tokens/web"], row["tokens/ids"]) for row in rows] == [(96 * step, 32 * step) for step in (1, 2, 3, 4)]
    assert_close(rows[-1]["val/loss"], 0.75 * rows[-1]["val_loss/web"] + 0.25 * rows[-1]["val_loss/ids"])


def test_a_mix_is_the_same_on_ep_2_and_across_a_resume(run, tmp_path, monkeypatch, on_ranks):
    monkeypatch.setattr(ranks, "_spawn", lambda work, config: on_ranks(2, work, config)[0])
    assert without_timing(train(tmp_path / "resumed", *run[1], halfway(run))) == without_timing(run[2])
    spread = train(tmp_path / "ep", *run[1], "parallel=ep", "trainer.devices=2")
    for row, expected in zip(spread, without_timing(run[2]), strict=True):
        names = [name for name in expected if name.startswith(("train/", "tokens/", "val"))]
        assert_close({name: row[name] for name in names}, {name: expected[name] for name in names})


def test_the_report_shows_the_load_by_source(run, tmp_path):
    load = json.loads((run[0] / "expert_load.json").read_text())
    assert {sum(layer) for layer in load["sources"]["ids"]} == {12 * compose(SMALL).topk.k}
    main(["report", str(shutil.copytree(run[0], tmp_path / "run"))])
    page = (tmp_path / "run/report.html").read_text()
    assert "Load by source and expert" in page and f"{run[2][-1]['val_loss/ids']:.4f}" in page


@pytest.mark.parametrize(
    "change", ["data.mix.web.weight=1", "data.seq_len=8", "data.global_batch=4", "data.document_mask=false"]
)
def test_other_data_is_refused_unless_asked_for(run, tmp_path, change):
    with pytest.raises(SystemExit, match=rf"(?s){change} \(the checkpoint has.*data\.new_stage=true"):
        train(tmp_path, *run[1], halfway(run), change)


def test_other_tokens_are_named_and_no_stage_changes_the_tokenizer(run, files, tmp_path):
    with pytest.raises(SystemExit, match=r"data\.mix\.web has other tokens"):
        train(tmp_path / "a", *run[1], halfway(run), f"data.mix.web.path={files}/held out.txt")
    train_tokenizer(tmp_path)
    with pytest.raises(SystemExit, match=r"Set data\.tokenizer=bytes"):
        train(tmp_path / "b", *run[1], halfway(run), f"data.tokenizer={tmp_path}", "data.new_stage=true")


def test_a_stage_that_changes_only_the_batches_order_keeps_the_optimizer(run, tmp_path):
    rows = train(
        tmp_path, *run[1], halfway(run), "data.mix.web.weight=6", "data.mix.ids.weight=2", "data.new_stage=true"
    )
    assert without_timing(rows) == without_timing(run[2])


def test_a_new_stage_goes_on_where_each_source_was_and_resumes_itself(run, files, tmp_path, monkeypatch):
    streams, module = [], data_module.TokenData
    monkeypatch.setattr(data_module, "TokenData", lambda stream: streams.append(stream) or module(stream))
    stage = [*run[1], "data.mix.web.weight=1", "data.global_batch=4", "trainer.max_steps=6"]
    rows = train(tmp_path / "a", *stage, halfway(run), "data.new_stage=true")
    assert [rows[-1][key] for key in ("tokens/web", "tokens/ids", "train/tokens")] == [192 + 128, 64 + 128, 256 + 256]

    batches = [*map(stream_of(*run[1]).batch, (1, 2)), *streams[0]]
    seen = Counter(tuple(row) for batch in batches for row in batch.inputs.tolist() if not 128 <= row[0] < 255)
    alone = stream_of(f"data.path={files}/web.jsonl", "data.global_batch=20").batch(1)
    assert seen == Counter(map(tuple, alone.inputs.tolist()))

    again = train(tmp_path / "b", *stage, f"resume={tmp_path}/a/checkpoints/step-00000004")
    assert without_timing(again) == without_timing(rows)


def test_a_stage_of_longer_sequences_on_one_corpus(run, files, tmp_path):
    one = [f"data.path={files}/web.jsonl", f"data.val_path={files}/held out.txt", "data.seq_len=48"]
    last = train(tmp_path, *one, halfway(run), "data.new_stage=true")[-1]
    assert (last["train/tokens"], last["tokens/web"]) == (256 + 2 * 8 * 48, 192)
