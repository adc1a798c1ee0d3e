"""Whole runs on one device, in this process."""

import csv
import functools
import json
import math

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from moe.commands.hydra_app import ROOT, compose
from moe.plan.plan import make_plan
from moe.runs.checkpoint import TensorReader
from moe.runs.paths import checkpoints_in
from moe.training import module
from tests.support import SMALL, assert_close, read_rows, train, without_timing

METRICS = {"train/loss", "train/aux_loss", "train/z_loss", "train/grad_norm", "train/lr", "train/tokens"}
HEALTH = ["max_violation", "dead_share", "load_entropy", "router_confidence", "bias_range"]
METRICS |= {"step", "perf/tokens_per_s", *(f"moe/{name}" for name in HEALTH)}
METRICS |= {f"{name}/layer_{layer}" for name in ["aux_loss", *HEALTH] for layer in (1, 2)}


def column(rows, name):
    return [row[name] for row in rows]


def test_a_run_learns_and_leaves_its_folder(tmp_path, capsys):
    schedule = ["trainer.max_steps=45", "trainer.log_every=10", "trainer.val_every=25", "trainer.checkpoint_every=20"]
    rows = train(tmp_path, *schedule, "optim.lr=0.01")
    assert column(rows, "step") == [10, 20, 25, 30, 40, 45]
    for row in rows:
        assert row.keys() == METRICS | (
            {"val/loss", "val/bits_per_byte", "val/max_violation"} if row["step"] in (25, 45) else set()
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
    # Traced as one graph; the GPU test below also generates code.
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager", fullgraph=True))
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


@pytest.mark.parametrize("optim", ["adamw", "muon"])
def test_clipping_comes_after_the_logged_norm(tmp_path, plain, optim):
    (row,) = train(tmp_path, f"optim={optim}", "optim.clip_norm=0.25", "trainer.max_steps=1")
    norm = row["train/grad_norm"]
    assert norm == plain[0][0]["train/grad_norm"] > 0.25
    train(tmp_path / "free", f"optim={optim}", "optim.clip_norm=null", "trainer.max_steps=1")
    clipped, free = (  # after one step, the first moment is a multiple of the gradient
        TensorReader(checkpoints_in(folder)[-1]).read("optim.lm_head.weight.exp_avg")
        for folder in (tmp_path, tmp_path / "free")
    )
    assert_close(clipped, free * 0.25 / norm)


def test_mfu_is_the_share_of_the_peak_rate(tmp_path):
    row = train(tmp_path, "trainer.peak_tflops=0.5")[-1]
    flops = make_plan(compose(SMALL), 256).flops_per_token
    assert_close(row["perf/mfu"], row["perf/tokens_per_s"] * flops / 0.5e12)


@pytest.mark.parametrize(
    ("broken", "overrides", "logged"),
    [
        ("train/loss", "", [1, 2]),
        ("train/grad_norm", "", [1, 2]),
        ("train/grad_norm", "trainer.log_every=2", [2]),  # seen only after step 4, whose own values are finite
        ("train/grad_norm", "trainer.log_every=2 optim=muon", [2]),
    ],
)
def test_a_non_finite_step_reaches_neither_weights_nor_checkpoints(
    tmp_path, monkeypatch, device, broken, overrides, logged
):
    modules, forward = [], module.LanguageModel.forward

    def remember(self, *_):
        if self.global_step == 2:  # on the CPU, where Lightning leaves the model
            modules.append((self, [tensor.to("cpu", copy=True) for tensor in self.state_dict().values()]))

    def poisoned(self, batch, *options):
        output = forward(self, batch, *options)
        (losses,) = output.losses
        if self.global_step == 2 and broken == "train/loss":
            return output._replace(losses=(losses._replace(total=losses.total + math.inf),))
        if self.global_step == 2:
            losses.total.register_hook(lambda grad: grad * math.nan)
        return output

    monkeypatch.setattr(module.LanguageModel, "forward", poisoned)
    monkeypatch.setattr(module.LanguageModel, "on_train_batch_start", remember)
    with pytest.raises(SystemExit, match=f"diverged at step 3: {broken} is"):
        train(
            tmp_path,
            "trainer.checkpoint_every=2",
            f"trainer.accelerator={device}",
            "trainer.cuda_graph=false",
            *overrides.split(),
        )
    ((model, before),) = modules
    assert all(map(torch.equal, model.state_dict().values(), before))
    assert checkpoints_in(tmp_path)[-1].name == "step-00000002" and column(read_rows(tmp_path), "step") == logged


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
@pytest.mark.parametrize(
    "overrides", ["backend=grouped_mm", "backend=triton", "backend=sonicmoe", "backend=sonicmoe model.compile=true"]
)
def test_a_gpu_run_tracks_the_cpu(tmp_path, overrides):
    sizes = ["model.hidden=64", "model.expert_width=32", "trainer.max_steps=8"]
    rows = train(tmp_path / "gpu", *sizes, "trainer.accelerator=cuda", *overrides.split())
    assert_close(column(rows, "train/loss"), column(train(tmp_path / "cpu", *sizes), "train/loss"), 5e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "override", ["trainer.cuda_graph=false", "trainer.cuda_graph=true", "optim=muon", "balance=global_aux"]
)
def test_steps_that_do_not_log_never_wait_for_the_gpu(tmp_path, monkeypatch, override):
    def arm(self, *_):
        torch.cuda.set_sync_debug_mode("error" if self.global_step in (2, 3) else "default")

    monkeypatch.setattr(module.LanguageModel, "on_train_batch_start", arm)
    sizes = ["model.hidden=64", "model.expert_width=32", "data.micro_batch=4", "trainer.max_steps=5", override]
    try:
        rows = train(tmp_path, *sizes, "trainer.accelerator=cuda", "backend=triton", "trainer.log_every=5")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert column(rows, "step") == [5]
