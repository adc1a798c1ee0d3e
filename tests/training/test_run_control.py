"""Schedules, roles, time limits, the best checkpoint and the profiler, through whole runs."""

import json
import math

import pytest
import torch

import moe
from moe.commands.hydra_app import compose
from moe.commands.main import main
from moe.runs.checkpoint import TensorReader
from moe.runs.paths import checkpoint_path, checkpoints_in, step_of
from moe.training.callbacks import stopper
from moe.training.optim.learning_rate import LearningRate
from tests.support import assert_close, read_summary, train, without_timing

EVERY_STEP = ["trainer.checkpoint_every=1", "trainer.keep_checkpoints=null"]


def rates(rows):
    return [row["train/lr"] for row in rows]


def weights(folder, step):
    return moe.load_model(checkpoint_path(folder, step)).state_dict()


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("optim.decay_steps=14", [0.25, 1, 0.55, 0.1, 0.1, 0.1]),
        ("optim.schedule=linear optim.decay_steps=14", [0.25, 1, 0.55, 0.1, 0.1, 0.1]),
        ("optim.schedule=linear", [0.25, 1, 1 - 0.9 * 5 / 16, 1 - 0.9 * 10 / 16, 1 - 0.9 * 14 / 16, 0.1]),
        ("optim.schedule=wsd", [0.25, 1, 1, 1, 0.55, 0.1]),
        ("optim.schedule=wsd optim.cooldown_steps=12 optim.min_lr_ratio=0", [0.25, 1, 11 / 12, 0.5, 1 / 6, 0]),
        ("optim.schedule=wsd optim.cooldown_steps=99 optim.min_lr_ratio=0", [0.25, 1, 11 / 16, 6 / 16, 2 / 16, 0]),
        ("optim.schedule=constant", [0.25, 1, 1, 1, 1, 1]),
    ],
)
def test_the_schedules(overrides, expected):
    rate = LearningRate.of(compose(["optim.lr=1", "optim.warmup_steps=4", "trainer.max_steps=20", *overrides.split()]))
    assert_close([rate(step) for step in (1, 4, 9, 14, 18, 20)], expected)


def test_a_cooldown_from_a_constant_run_is_the_run_that_planned_it(tmp_path, capsys):
    wsd = ["optim.schedule=wsd", "optim.cooldown_steps=3", "trainer.max_steps=7"]
    train(tmp_path / "trunk", "optim.schedule=constant")
    branch = train(tmp_path / "branch", *wsd, f"resume={checkpoint_path(tmp_path / 'trunk', 4)}")
    planned = train(tmp_path / "planned", *wsd, "trainer.val_every=4")
    assert without_timing(branch) == without_timing(planned) and "Warning" not in capsys.readouterr().out


def test_a_cooldown_from_a_cosine_run_starts_at_its_rate_and_survives_a_resume(tmp_path, capsys):
    wsd = ["optim.schedule=wsd", "optim.cooldown_steps=4", "trainer.max_steps=8", "optim.min_lr_ratio=0", *EVERY_STEP]
    last = rates(train(tmp_path / "trunk", "optim.decay_steps=6", "optim.lr=0.001"))[-1]
    rows = train(tmp_path / "branch", *wsd, f"resume={tmp_path / 'trunk'}")
    assert_close(rates(rows)[3:], [last * share for share in (1, 0.75, 0.5, 0.25, 0)])
    again = train(tmp_path / "again", *wsd, f"resume={checkpoint_path(tmp_path / 'branch', 6)}")
    assert without_timing(again) == without_timing(rows) and "Warning" not in capsys.readouterr().out


def test_a_jump_in_the_rate_is_announced_with_its_remedy(tmp_path, capsys):
    train(tmp_path, "optim.min_lr_ratio=1")
    train(tmp_path, "trainer.max_steps=6", "optim.min_lr_ratio=0", f"resume={tmp_path}")
    (warning,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Warning")]
    assert "from 0.003 at step 4 to 0.000439" in warning and "optim.schedule=wsd optim.cooldown_steps=2" in warning


@pytest.mark.parametrize("optim", ["adamw", "muon"])
def test_a_role_scales_its_own_updates_and_no_others(tmp_path, optim):
    def updates(name, *overrides):
        train(tmp_path / name, f"optim={optim}", "trainer.max_steps=1", "optim.lr=0.1", *overrides)
        return weights(tmp_path / name, 1)

    start, plain = updates("start", "optim.lr=0"), updates("plain")
    scaled = updates("scaled", "+optim.lr_scale.router=0.25", "+optim.lr_scale.experts=2")
    for name, weight in start.items():
        factor = 0.25 if "router.gate" in name else 2 if ".experts." in name else 1
        assert_close({name: scaled[name] - weight}, {name: factor * (plain[name] - weight)})


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_frozen_roles_stay_hold_no_state_and_may_thaw(tmp_path, precision):
    settings = [f"trainer.precision={precision}", *EVERY_STEP]
    train(tmp_path, *settings, "optim.freeze=[router,experts,norm]", "trainer.max_steps=2")
    train(tmp_path, *settings, "trainer.max_steps=3", f"resume={tmp_path}")
    first, second, third = (weights(tmp_path, step) for step in (1, 2, 3))
    for name in first:
        frozen = any(part in name for part in (".router.", ".experts.", "norm."))
        assert torch.equal(first[name], second[name]) == frozen and not torch.equal(second[name], third[name]), name
    stored = TensorReader(checkpoint_path(tmp_path, 2))
    assert stored.shape("optim.norm.weight.exp_avg") is None and stored.shape("optim.lm_head.weight.exp_avg")


def test_freezing_everything_is_refused(tmp_path):
    with pytest.raises(SystemExit, match="leaves nothing to train"):
        train(tmp_path, "optim.freeze=[embedding,attention,norm,dense_mlp,router,experts,shared_experts,head]")


def test_the_bias_stops_when_its_schedule_does(tmp_path):
    rows = train(tmp_path, "+balance.schedule.bias_rate=[[2,1],[3,0]]", *EVERY_STEP)
    biases = [weights(tmp_path, step)["layers.1.mlp.router.selection_bias"] for step in (1, 2, 3, 4)]
    assert [torch.equal(*biases[at : at + 2]) for at in range(3)] == [False, True, True]
    assert [row["schedule/bias_rate"] for row in rows] == [0.001, 0.001, 0, 0]


def test_a_run_at_its_time_limit_validates_saves_and_is_finished(tmp_path, monkeypatch, capsys):
    clock = [0]
    monkeypatch.setattr(stopper, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    tick = lambda *_: clock.__setitem__(0, clock[0] + 25)  # noqa: E731
    monkeypatch.setattr("moe.training.module.LanguageModel.on_train_batch_start", tick)
    settings = ["trainer.max_steps=100", "trainer.log_every=50"]
    (row,) = train(tmp_path, *settings, "trainer.max_time=00:01:00")
    assert row["step"] == 3 and "val/loss" in row and [step_of(path) for path in checkpoints_in(tmp_path)] == [3]
    assert read_summary(tmp_path).items() >= {"finished": True, "stopped_by": "max_time"}.items()
    main(["report", str(tmp_path)])
    output = capsys.readouterr().out
    assert "Stopped by trainer.max_time=00:01:00 and saved after step 3" in output and "Left out" not in output

    # The limit is the run's, and not each command's.
    assert train(tmp_path, *settings, "trainer.max_time=00:01:00", f"resume={tmp_path}") == [row]
    assert train(tmp_path, *settings, "trainer.max_time=00:02:00", f"resume={tmp_path}")[-1]["step"] == 5


def test_the_best_checkpoint_outlives_pruning_and_a_resume(tmp_path, own_parts):
    moe.register_schedule("spoiling")(lambda step, optim: 1 if step <= 3 else 1000)
    settings = ["optim.schedule=spoiling", "trainer.val_every=1", "trainer.keep_checkpoints=1"]
    train(tmp_path, *settings, "trainer.keep_best=true", "trainer.max_steps=5")
    with pytest.raises(SystemExit, match="would delete its best checkpoint"):
        train(tmp_path, *settings, "trainer.max_steps=6", f"resume={tmp_path}")
    rows = train(tmp_path, *settings, "trainer.keep_best=true", "trainer.max_steps=6", f"resume={tmp_path}")
    assert min(rows, key=lambda row: row["val/loss"])["step"] == 3
    assert [step_of(path) for path in checkpoints_in(tmp_path)] == [3, 6]
    best = {"best_checkpoint": "checkpoints/step-00000003", "best_val_loss": rows[2]["val/loss"]}
    assert read_summary(tmp_path).items() >= best.items()


def test_the_profile_writes_a_trace_and_says_where_the_time_goes(tmp_path, capsys, device):
    sizes = ["model.hidden=64", "model.expert_width=32", f"trainer.accelerator={device}"]
    train(tmp_path, *sizes, "debug=profile", "trainer.max_steps=9")
    output = capsys.readouterr().out
    product = "aten::mm" if device.type == "cpu" else "_project"
    assert "mean of 3 from step 6" in output and "forward and backward" in output
    assert any(product in event["name"] for event in json.loads((tmp_path / "profile.json").read_text())["traceEvents"])
    shares = [float(line.split()[2].rstrip("%")) for line in output.splitlines() if " ms " in line and line[0] == " "]
    assert math.isclose(sum(shares[:2]), 100, abs_tol=0.2) and 0 < sum(shares[2:]) <= 100
    assert json.loads((tmp_path / "run.json").read_text())["version"] == moe.__version__
