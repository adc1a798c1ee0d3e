"""Parts of a user's own, from a file, through every command."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch

import moe
from moe.commands.hydra_app import compose
from moe.commands.main import main
from moe.errors import UserError
from moe.plugins import load_plugins
from moe.runs.checkpoint import TensorReader
from moe.runs.paths import checkpoint_path
from moe.training.resolve import resolve
from tests.support import ROOT, SMALL, assert_close, finish, read_rows, start, train, without_timing

pytestmark = pytest.mark.usefixtures("own_parts")

ENV = os.environ | {"PYTHONPATH": str(ROOT)}
PAGE = (ROOT / "docs/extending.md").read_text()
COPIES = """
import math

import torch

import moe
from moe.experts.reference import compute

moe.register_score("my_sigmoid", capturable=True)(lambda logits: logits.sigmoid())
moe.register_loss("my_z", capturable=True)(lambda routing: routing.logits.logsumexp(-1) ** 2)
moe.register_selection("my_topk", capturable=True)(lambda scores, topk: scores.topk(topk.k).indices)
moe.register_bias_rule("my_sign")(lambda bias, counts, rate: bias + rate * (counts.float().mean() - counts).sign())
moe.register_backend("my_loop")(lambda *arguments: compute(*arguments))
moe.register_optimizer("my_adamw")(lambda groups, optim: torch.optim.AdamW(groups, betas=optim.betas, eps=optim.eps))


@moe.register_schedule("my_cosine")
def cosine(step, optim):
    height = (1 + math.cos(math.pi * (step - optim.warmup_steps) / (optim.decay_steps - optim.warmup_steps))) / 2
    return optim.min_lr_ratio + (1 - optim.min_lr_ratio) * height


@moe.register_optimizer("mixed_state")
class MixedState(torch.optim.Optimizer):
    def __init__(self, groups, optim):
        super().__init__(groups, {})

    def step(self, closure=None):
        closure and closure()
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                state["mean"] = (0.5 * state.get("mean", 0) + weight.grad).bfloat16()
                state["calls"] = state.get("calls", torch.tensor(0)) + 1
                state["count"], state["scale"] = state.get("count", 0) + 1, 0.9 * state.get("scale", 1.0)
                weight.data -= group["lr"] * state["scale"] * state["mean"] * (int(state["calls"]) + state["count"])
"""
ROUTING = "router.score=my_sigmoid topk.selection=my_topk +balance.losses.my_z=0.01 balance.bias_rule=my_sign"
THE_REST = "backend.name=my_loop optim.name=my_adamw optim.schedule=my_cosine"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    (folder / "copies.py").write_text(COPIES)
    (folder / "ideas.py").write_text(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)[0])
    return folder


@pytest.fixture
def copies(folder):
    return f"plugins=[{folder}/copies.py]"


@pytest.fixture(scope="module")
def built_in(tmp_path_factory):
    return without_timing(train(tmp_path_factory.mktemp("built-in"), "balance.z_coeff=0.01"))


@pytest.mark.slow
def test_copies_of_every_part_train_as_the_built_ins_do_on_two_ranks(tmp_path, copies, built_in):
    overrides = f"{ROUTING} {THE_REST} parallel=ep trainer.devices=2 data.micro_batch=2 model.recompute=true"
    finish(start("-m", *SMALL, copies, *overrides.split(), f"hydra.sweep.dir={tmp_path}"))
    for row, expected in zip(without_timing(read_rows(tmp_path / "0")), built_in, strict=True):
        assert_close(row, expected | {"train/my_z": expected["train/z_loss"]})


def test_a_compiled_model_takes_them_as_one_graph(tmp_path, copies, built_in, monkeypatch):
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda model, **_: compile_(model, backend="aot_eager", fullgraph=True))
    rows = train(tmp_path, copies, *ROUTING.split(), "model.compile=true")
    assert_close(rows[-1]["train/loss"], built_in[-1]["train/loss"])


@pytest.mark.parametrize("command", ["verify", "plan"])
def test_verify_and_plan_take_them(copies, command, capsys):
    main([command, *SMALL, copies, *f"{ROUTING} {THE_REST}".split()])
    assert ("train/my_z" if command == "verify" else "backend=my_loop, optim=my_adamw") in capsys.readouterr().out


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_optimizer_resumes_with_whatever_numbers_it_keeps(tmp_path, copies, precision):
    settings = [copies, "optim.name=mixed_state", "trainer.checkpoint_every=2", f"trainer.precision={precision}"]
    rows = train(tmp_path / "whole", *settings)
    resumed = train(tmp_path / "rest", *settings, f"resume={checkpoint_path(tmp_path / 'whole', 2)}")
    assert without_timing(resumed) == without_timing(rows)
    assert TensorReader(checkpoint_path(tmp_path / "rest", 4)).read("optim.norm.weight.calls") == 4


def test_the_manuals_example(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    overrides = re.search(r"moe train (plugins=.*?)\n```", PAGE, re.DOTALL)[1].replace("\\\n", " ").split()
    assert len((folder / "ideas.py").read_text().splitlines()) <= 32
    rows = train(tmp_path, *overrides, "trainer.val_every=2")
    assert 0 < rows[-1]["train/entropy"] < torch.tensor(16.0).log() and rows[-1]["gate/norm"] > 0
    plain = train(tmp_path / "plain", "plugins=[ideas.py]", "router.score=tanh")
    assert rows[0]["train/loss"] == plain[0]["train/loss"] and rows[-1]["train/loss"] != plain[-1]["train/loss"]

    # In a process that has not loaded the file, and beside it: the run names it, and it must not be imported.
    script = "import sys, moe.commands.main as m\ntry: m.main(sys.argv[1:])\nfinally: print('ideas' in sys.modules)"
    refused = subprocess.run(
        [sys.executable, "-c", script, "sample", tmp_path], capture_output=True, text=True, env=ENV
    )
    assert "router.score=tanh is unknown" in refused.stderr and "--plugin FILE" in refused.stderr
    assert (refused.returncode, refused.stdout) == (1, "False\n")
    finish(start("sample", tmp_path, "--plugin", "ideas.py", "--tokens", "2", program=("-m", "moe")))
    with pytest.raises(SystemExit, match=r"cannot express:\n  router.score=tanh"):
        main(["export", str(tmp_path), str(tmp_path / "out")])


def test_a_resume_takes_no_plug_in_or_callback_from_the_run(folder, tmp_path):
    train(tmp_path, f"plugins=[{folder}/ideas.py]", "+callbacks.norm._target_=ideas.GateNorm", "trainer.max_steps=2")
    assert "gate/norm" not in train(tmp_path, f"resume={tmp_path}")[-1]
    assert json.loads((tmp_path / "run.json").read_text())["config"]["plugins"] == []


def test_an_installed_package_registers_through_its_entry_point(tmp_path):
    (tmp_path / "shipped.py").write_text("import moe\nmoe.register_score('shipped')(lambda logits: logits.exp())")
    (info := tmp_path / "shipped-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: shipped\nVersion: 1")
    (info / "entry_points.txt").write_text("[moe.plugins]\nshipped = shipped")
    code = "import moe; print(moe.RouterConfig(score='shipped').score)"
    assert finish(start(program=("-c", code), env={"PYTHONPATH": f"{ROOT}:{tmp_path}"})) == "shipped\n"


@pytest.mark.parametrize(
    ("register", "function", "override", "words"),
    [
        (moe.register_score, lambda logits: logits, "router.score=odd", "gave a negative score"),
        (moe.register_score, lambda logits: logits.exp().sum(1), "router.score=odd", r"must return a tensor \[T, E\]"),
        (moe.register_loss, lambda routing: routing.logits.mean(), "+balance.losses.odd=1", r"\[T\].*one of \[\]"),
        (moe.register_selection, lambda s, topk: 0 * s[:, : topk.k].long(), "topk.selection=odd", "8 different"),
        (moe.register_bias_rule, lambda *_: None, "balance.bias_rule=odd", "returned NoneType"),
        (moe.register_optimizer, lambda *_: None, "optim.name=odd", "must return a torch.optim.Optimizer"),
        (moe.register_schedule, lambda *_: -1, "optim.schedule=odd", "gave -1.0 at step 4"),
        (moe.register_loss, lambda routing: routing.expert_ids[:, 0], "+balance.losses.odd=1", "has no gradient"),
    ],
)
def test_a_part_that_returns_the_wrong_thing_is_named(tmp_path, register, function, override, words):
    register("odd")(function)
    with pytest.raises(SystemExit, match=words):
        train(tmp_path, override)


def test_a_bias_that_is_not_finite_stops_the_run_unsaved(tmp_path):
    moe.register_bias_rule("logarithmic")(lambda bias, counts, rate: bias - rate * counts.log())  # of 0, for some
    with pytest.raises(SystemExit, match="diverged at step 1: the selection bias is inf"):
        train(tmp_path, "balance.bias_rule=logarithmic", "data.global_batch=1", "topk.k=2", "data.seq_len=2")
    assert not (tmp_path / "checkpoints").exists()


def test_a_schedule_is_not_asked_about_steps_after_the_last(tmp_path):
    moe.register_schedule("to_zero")(lambda step, optim: 1 - step / optim.decay_steps)
    assert train(tmp_path, "optim.schedule=to_zero")[-1]["train/lr"] == 0


def test_a_score_that_underflows_keeps_weights_and_gradients_finite():
    moe.register_score("tanh")(lambda logits: (logits.tanh() + 1) / 2)
    layer = moe.MoELayer(
        4, 4, moe=moe.MoEConfig(num_experts=4), topk=moe.TopKConfig(k=2), router=moe.RouterConfig(score="tanh")
    )
    torch.nn.init.eye_(layer.router.gate.weight)
    output, stats = layer(torch.tensor([[-90.0, -80, -70, -60], [90, 0, -90, 1]]))
    (output.sum() + stats.aux_loss()).backward()
    assert layer.router.gate.weight.grad.isfinite().all() and output.isfinite().all()
    assert_close(stats.score_sums.sum(), 2.0)


@pytest.mark.parametrize(
    ("name", "source", "words"),
    [
        ("mine.py", None, "no such Python file"),
        ("mine.py", "x = 1\ny = x / 0", r"ZeroDivisionError: division by zero \(.*mine.py, line 2\)"),
        ("mine.py", "def broken(:", r"SyntaxError.*mine.py, line 1"),
        ("mine.py", "import moe\nmoe.register_score('sigmoid')(abs)", "router.score=sigmoid: that name is built in"),
        ("mine.py", "import moe\nmoe.register_loss('loss')(abs)", "balance.losses=loss: that name is built in"),
        ("mine.py", "import moe\n@moe.register_score\ndef tanh(x): pass", "needs a name"),
        ("random.py", "", "would hide the module random"),
    ],
)
def test_a_file_that_does_not_load_says_why(tmp_path, name, source, words):
    if source is not None:
        (tmp_path / name).write_text(source)
    with pytest.raises(UserError, match=words):
        load_plugins([str(tmp_path / name)])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("overrides", "graph"),
    [
        (ROUTING, True),
        (f"{ROUTING} optim.name=my_adamw optim.schedule=my_cosine", True),
        ("backend.name=my_loop balance.z_coeff=0.01", False),
    ],
)
def test_the_copies_track_the_built_ins_on_a_gpu(tmp_path, copies, overrides, graph):
    settings = ["trainer.accelerator=cuda", "model.hidden=64", "model.expert_width=32", "data.micro_batch=2"]
    assert resolve(compose([*SMALL, *settings, copies, *overrides.split()])).trainer.cuda_graph == graph
    rows = train(tmp_path / "mine", *settings, copies, *overrides.split())
    expected = train(tmp_path / "ours", *settings, "balance.z_coeff=0.01")
    for name in ("train/loss", "train/z_loss", "train/grad_norm"):
        assert_close([row[name] for row in rows], [row[name] for row in expected], 1e-2)
    main(["verify", "trainer.accelerator=cuda", copies, *overrides.split()])


@pytest.mark.gpu
def test_code_that_waits_for_the_gpu_runs_without_a_graph_and_is_refused_with_one(tmp_path):
    (tmp_path / "waits.py").write_text("import moe\nmoe.register_score('waits')(lambda x: (x - x.max().item()).exp())")
    settings = [*SMALL, "trainer.accelerator=cuda", f"plugins=[{tmp_path}/waits.py]", "router.score=waits"]
    assert "no Python code of router.score=waits" in finish(start(*settings, cwd=tmp_path))
    output = finish(start(*settings, "trainer.cuda_graph=true", cwd=tmp_path), status=1)
    assert "Set trainer.cuda_graph=false" in output and "Traceback" not in output
