"""Whole runs on one device, in this process."""

import csv
import json
import math

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from moe.commands.hydra_app import ROOT, compose
from moe.training import module
from moe.training.optim import learning_rate
from moe.training.paths import checkpoints_in
from tests.support import assert_close, read_rows, train, without_timing

METRICS = {"train/loss", "train/aux_loss", "train/z_loss", "train/grad_norm", "train/lr", "train/tokens"}
METRICS |= {"step", "moe/max_violation", "perf/tokens_per_s"}


def column(rows, name):
    return [row[name] for row in rows]


def test_a_run_learns_and_leaves_its_folder(tmp_path, capsys):
    schedule = ["trainer.max_steps=45", "trainer.log_every=10", "trainer.val_every=25", "trainer.checkpoint_every=20"]
    rows = train(tmp_path, *schedule, "optim.lr=0.01")
    assert column(rows, "step") == [10, 20, 25, 30, 40, 45]
    assert all(
        row.keys() - {"val/loss"} == METRICS and ("val/loss" in row) == (row["step"] in (25, 45)) for row in rows
    )
    assert rows[-1]["val/loss"] < math.log(256) - 1.5 and rows[-1]["train/tokens"] == 45 * 8 * 16
    assert [path.name for path in checkpoints_in(tmp_path)] == ["step-00000040", "step-00000045"]

    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary.items() >= rows[-1].items() and summary["backend"] == "grouped_mm"
    assert summary["params_total"] - summary["params_active"] == 2 * 256 * 32 + 2 * 8 * 3 * 16 * 32
    assert json.loads((tmp_path / "run.json").read_text())["config"]["optim"]["lr"] == 0.01
    assert "Finished 45 steps" in capsys.readouterr().out


@pytest.mark.parametrize("family", [file.stem for file in sorted((ROOT / "conf" / "moe").glob("*.yaml"))])
def test_every_family_trains(tmp_path, family):
    experts = compose([f"moe={family}"]).moe.num_experts
    losses = column(train(tmp_path, f"moe={family}", f"moe.num_experts={experts}"), "train/loss")
    assert losses[-1] < losses[0]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    return train(folder), json.loads((checkpoints_in(folder)[-1] / "manifest.json").read_text())["files"][
        "__0_0.distcp"
    ]


@pytest.mark.parametrize("override", ["model.recompute=true", "trainer.val_every=1"])
def test_recomputation_and_validation_change_nothing(tmp_path, plain, override):
    rows, (expected, weights_and_biases) = without_timing(train(tmp_path, override)), plain
    assert all(row.items() >= other.items() for row, other in zip(rows, without_timing(expected), strict=True))
    assert weights_and_biases in (checkpoints_in(tmp_path)[-1] / "manifest.json").read_text()


@pytest.mark.parametrize(
    "overrides", ["data.micro_batch=2", "backend=reference", "model.compile=true model.recompute=true"]
)
def test_the_same_curves(tmp_path, plain, overrides, monkeypatch):
    compile_module = torch.nn.Module.compile  # traced as one graph; the GPU test below also generates code
    monkeypatch.setattr(
        torch.nn.Module, "compile", lambda self: compile_module(self, backend="aot_eager", fullgraph=True)
    )
    rows = train(tmp_path, *overrides.split())
    for row, expected in zip(without_timing(rows), without_timing(plain[0]), strict=True):
        assert_close(row, expected)


def test_the_aux_loss_and_the_bias_each_balance(tmp_path):
    def violation(balance, *more):
        more = ("data.global_batch=32", *more)  # enough tokens that chance alone leaves little violation
        rows = train(
            tmp_path / f"{balance}{len(more)}", f"balance={balance}", "topk.k=2", "trainer.max_steps=40", *more
        )
        return sum(column(rows[-10:], "moe/max_violation")) / 10

    assert violation("aux", "balance.aux_coeff=0.1") < violation("none") / 2
    # With the weights still, since the bias follows a moving router only over hundreds of steps.
    assert violation("bias", "optim.lr=0", "balance.bias_rate=0.002") < violation("none", "optim.lr=0") / 2


def test_clipping_comes_after_the_logged_norm(tmp_path, plain, monkeypatch):
    norms = []
    hook = lambda self, optimizer: norms.append(module.gradient_norm(self.parameters()))  # noqa: E731
    monkeypatch.setattr(module.LanguageModel, "on_before_optimizer_step", hook)
    rows = train(tmp_path, "optim.clip_norm=0.25")
    assert rows[0]["train/grad_norm"] == plain[0][0]["train/grad_norm"] > 0.25
    assert_close(torch.stack(norms), [0.25] * 4)


def test_the_schedule():
    config = compose(["optim.lr=1", "optim.warmup_steps=4", "trainer.max_steps=20", "optim.decay_steps=14"])
    assert_close([learning_rate(step, config) for step in (1, 4, 9, 14, 20)], [0.25, 1, 0.55, 0.1, 0.1])


@pytest.mark.parametrize("broken", ["train/loss", "train/grad_norm"])
def test_a_non_finite_step_reaches_neither_weights_nor_checkpoints(tmp_path, monkeypatch, broken):
    modules, forward = [], module.LanguageModel.forward

    def poisoned(self, batch):
        loss, stats = forward(self, batch)
        if self.step == 2:
            modules.append((self, [parameter.clone() for parameter in self.state_dict().values()]))
            loss.register_hook(lambda grad: grad * (math.nan if broken == "train/grad_norm" else 1))
            loss = loss + (math.inf if broken == "train/loss" else 0)
        return loss, stats

    monkeypatch.setattr(module.LanguageModel, "forward", poisoned)
    with pytest.raises(SystemExit, match=f"diverged at step 3: {broken} is"):
        train(tmp_path, "trainer.checkpoint_every=1")
    ((model, before),) = modules
    assert all(map(torch.equal, model.state_dict().values(), before))
    assert checkpoints_in(tmp_path)[-1].name == "step-00000002" and column(read_rows(tmp_path), "step") == [1, 2]


@pytest.mark.parametrize("logger", ["csv", "tensorboard"])
def test_local_loggers_hold_each_step_once_after_a_resume(tmp_path, logger):
    train(tmp_path, f"logger={logger}", "trainer.max_steps=2")
    rows = train(tmp_path, f"logger={logger}", f"resume={tmp_path}")
    if logger == "csv":
        with (tmp_path / "metrics.csv").open() as file:
            logged = [(int(row["step"]), float(row["train/aux_loss"])) for row in csv.DictReader(file)]
    else:
        events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train/aux_loss")
        logged = [(event.step, event.value) for event in events]
    assert_close(logged, [(row["step"], row["train/aux_loss"]) for row in rows])


@pytest.mark.gpu
@pytest.mark.parametrize("overrides", ["backend=grouped_mm", "backend=sonicmoe", "backend=sonicmoe model.compile=true"])
def test_a_gpu_run_tracks_the_cpu(tmp_path, overrides):
    sizes = ["model.hidden=64", "model.expert_width=32", "trainer.max_steps=8"]
    rows = train(tmp_path / "gpu", *sizes, "trainer.accelerator=cuda", *overrides.split())
    assert_close(column(rows, "train/loss"), column(train(tmp_path / "cpu", *sizes), "train/loss"), 5e-3)
