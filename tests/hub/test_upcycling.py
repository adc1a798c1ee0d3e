"""`moe upcycle`, against the dense model in transformers."""

import pytest
import torch

import moe
from moe.commands.main import main
from tests.hub.releases import TOKENS, opened, read_json, saved, tensors_in
from tests.support import assert_close, relative_error, train


def upcycle(dense, out, options):
    main(["upcycle", str(dense), str(out), *options.split()])
    return out


@pytest.mark.parametrize(
    ("variant", "dtype", "options", "model_type"),
    [
        ("llama", torch.float32, "--experts 4 --k 2", "mixtral"),
        ("llama", torch.bfloat16, "--experts 12 --k 6 --granularity 3", "mixtral"),
        ("llama biased", torch.float32, "--experts 3 --k 1", "granitemoe"),
        ("qwen2", torch.float32, "--experts 8 --k 2 --granularity 2", "qwen2_moe"),
        ("qwen3", torch.bfloat16, "--experts 16 --k 8 --granularity 4", "qwen3_moe"),
    ],
)
@pytest.mark.filterwarnings("ignore:topk.k=1")
def test_the_moe_computes_the_dense_function(tmp_path, variant, dtype, options, model_type):
    saved(variant, tmp_path / "dense", dtype)
    expected = opened(tmp_path / "dense", dtype=torch.float32)(TOKENS).logits
    theirs = opened(out := upcycle(tmp_path / "dense", tmp_path / "moe", options), dtype=torch.float32)
    assert (theirs.config.model_type, theirs.generation_config.eos_token_id) == (model_type, 2)
    assert read_json(out / "config.json")["dtype"] == ("bfloat16" if variant == "qwen3" else "float32")
    assert_close(theirs(TOKENS).logits, expected)
    assert_close(moe.load_model(out)(TOKENS), expected)


def test_a_dense_run_of_our_own_is_upcycled_and_trains_on(tmp_path):
    train(tmp_path / "dense", "model.dense=true", "model.dense_layers=0", "trainer.max_steps=1")
    out = upcycle(tmp_path / "dense", tmp_path / "moe", "--experts 8 --k 4 --granularity 2")
    assert_close(opened(out)(TOKENS).logits, moe.load_model(tmp_path / "dense")(TOKENS))
    train(tmp_path / "run", f"init_from={out}")
    first, _, copy, *_ = moe.load_model(tmp_path / "run").layers[0].mlp.experts.down_proj
    assert not torch.equal(first, copy)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    saved("llama", folder := tmp_path_factory.mktemp("dense"))
    return folder


def test_redrawing_replaces_that_share_of_each_experts_channels(dense, tmp_path):
    kept, redrawn, again, other = (
        tensors_in(upcycle(dense, tmp_path / str(index), f"--experts 4 --k 2 {more}"))
        for index, more in enumerate(("", "--redraw 0.25", "--redraw 0.25", "--redraw 0.25 --seed 1"))
    )
    assert_close(again, redrawn, 0)
    channels = []
    for expert in range(4):
        gate, up, down = (f"model.layers.1.block_sparse_moe.experts.{expert}.{w}.weight" for w in ("w1", "w3", "w2"))
        changed = [(redrawn[name] != kept[name]).all(axis) for name, axis in ((gate, 1), (up, 1), (down, 0))]
        assert changed[0].sum() == 9 and all(torch.equal(each, changed[0]) for each in changed)
        assert torch.equal(redrawn[gate][~changed[0]], kept[gate][~changed[0]])
        assert relative_error(redrawn[gate][changed[0]].std(), 0.15) < 0.2
        assert not torch.equal(other[gate], redrawn[gate])
        channels.append(tuple(changed[0].tolist()))
    assert len(set(channels)) == 4


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--experts 0 --k 1", "--experts 0 must be"),
        ("--experts 4 --k 5", "--k 5 must be"),
        ("--experts 8 --k 2 --granularity 4", "--granularity 4 must divide"),
        ("--experts 8 --k 2 --granularity 0", "--granularity 0 must divide"),
        ("--experts 10 --k 5 --granularity 5", "does not divide its MLP's width of 36"),
        ("--experts 4 --k 2 --redraw nan", "--redraw nan must be"),
        ("--experts 4 --k 2 --seed -1", "--seed -1 must be"),
    ],
)
def test_mistakes_are_refused(dense, tmp_path, options, words):
    with pytest.raises(SystemExit, match=words):
        upcycle(dense, tmp_path / "out", options)
    assert not list(tmp_path.iterdir())


def test_an_moe_is_not_upcycled_and_nothing_is_overwritten(dense, tmp_path):
    saved("mixtral", tmp_path / "moe")
    with pytest.raises(SystemExit, match="has experts already"):
        upcycle(tmp_path / "moe", tmp_path / "out", "--experts 4 --k 2")
    with pytest.raises(SystemExit, match="exists"):
        upcycle(dense, tmp_path / "moe", "--experts 4 --k 2")
