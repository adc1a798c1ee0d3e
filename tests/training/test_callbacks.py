"""Lightning's stock callbacks and a user's own, on fresh and resumed runs."""

import csv
import math

import numpy as np
import pytest
import torch
from lightning import Callback

from moe.commands.hydra_app import compose
from moe.runs.paths import checkpoints_in, step_of
from moe.training import run
from tests.support import SMALL, assert_close, read_rows, read_summary, train

STOCK = "lightning.pytorch.callbacks"
# No validation can improve by this much, so the run stops at its fourth.
IMPATIENT = ["callbacks=early_stopping", "callbacks.early_stopping.min_delta=100", "trainer.val_every=2"]


def own(kind, **arguments):
    keys = {"_target_": f"{__name__}.{kind.__name__}", **arguments}
    return [f"+callbacks.own.{key}={value}" for key, value in keys.items()]


def test_early_stopping_counts_on_across_a_resume(tmp_path, capsys):
    settings = [*IMPATIENT, "optim.decay_steps=50"]
    whole = train(tmp_path / "whole", *settings, "trainer.max_steps=50")
    assert "Stopped by a callback and saved after step 8" in capsys.readouterr().out
    train(tmp_path / "parts", *settings, "trainer.max_steps=4")
    parts = train(tmp_path / "parts", *settings, "trainer.max_steps=50", f"resume={tmp_path / 'parts'}")
    assert whole[-1]["step"] == parts[-1]["step"] == step_of(checkpoints_in(tmp_path / "parts")[-1]) == 8
    assert whole[-1]["val/loss"] == parts[-1]["val/loss"]
    patient = "callbacks.early_stopping.patience=5", "trainer.max_steps=50", f"resume={tmp_path / 'parts'}"
    assert train(tmp_path / "parts", *settings, *patient)[-1]["step"] == 12


@pytest.mark.parametrize("optim", ["adamw", "muon"])
def test_the_rate_monitor_logs_each_groups_rate_at_its_step(tmp_path, optim):
    settings = [f"optim={optim}", "callbacks=lr_monitor", "+optim.lr_scale.router=0.5", "trainer.log_every=2"]
    settings += ["optim.decay_steps=8", "logger=csv"]
    train(tmp_path, *settings, "trainer.max_steps=3")
    rows = train(tmp_path, *settings, "trainer.max_steps=8", f"resume={tmp_path}")
    rows, name = [row for row in rows if row["step"] % 2 == 0], {"adamw": "lr-AdamW", "muon": "lr-Muon"}[optim]
    assert [row["step"] for row in rows] == [2, 4, 6, 8]
    for role, scale in (("head", 1), ("router", 0.5)):
        assert_close([row[f"{name}/{role}"] for row in rows], [scale * row["train/lr"] for row in rows])
    with (tmp_path / "metrics.csv").open() as file:
        assert float(list(csv.DictReader(file))[-1][f"{name}/head"]) == rows[-1][f"{name}/head"]


class Watcher(Callback):
    """Logs what Lightning tells it, and counts the steps that it has seen."""

    def __init__(self, stop_at=None, stopping_rank=0):
        self.stop_at, self.stopping_rank, self.seen = stop_at, stopping_rank, torch.tensor(0)

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.seen = self.seen + 1
        told = {"step": trainer.global_step, "seen": self.seen, "loss": trainer.callback_metrics["train/loss"]}
        module.log_dict({f"own/{name}": float(value) for name, value in (told | {"output": outputs["loss"]}).items()})
        if trainer.global_step == self.stop_at and trainer.global_rank == self.stopping_rank:
            trainer.should_stop = True

    def on_validation_epoch_end(self, trainer, module):
        module.log("own/validated", 1.0)

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state_dict):
        self.seen = state_dict["seen"]


def test_a_callback_sees_the_step_logs_into_its_row_and_keeps_its_state(tmp_path):
    train(tmp_path, *own(Watcher), "trainer.max_steps=2")
    rows = train(tmp_path, *own(Watcher), f"resume={tmp_path}")
    assert [(row["own/step"], row["own/seen"]) for row in rows] == [(step, step) for step in (1, 2, 3, 4)]
    assert all(row["own/loss"] == row["own/output"] == row["train/loss"] for row in rows)
    assert ["own/validated" in row for row in rows] == [False, True, False, True] and "epoch" not in rows[-1]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_that_a_callback_stops_is_saved_and_says_why(tmp_path, on_ranks, ranks):
    settings = [*own(Watcher, stop_at=3, stopping_rank=ranks - 1), "trainer.max_steps=50", "trainer.log_every=10"]
    job, config = run.Job(tmp_path, []), compose([*SMALL, *settings, f"trainer.devices={ranks}"])
    run.train(job, config) if ranks == 1 else on_ranks(ranks, run.train, job, config)
    (row,) = read_rows(tmp_path)
    assert row["step"] == 3 and "val/loss" in row and [step_of(path) for path in checkpoints_in(tmp_path)] == [3]
    assert read_summary(tmp_path).items() >= {"finished": True, "stopped_by": "callback"}.items()


class Blinder(Callback):
    """Zeroes the head for each validation, behind autograd's back."""

    def on_validation_start(self, trainer, module):
        self.head = module.decoder.lm_head.weight.data.clone()
        module.decoder.lm_head.weight.data.zero_()

    def on_validation_end(self, trainer, module):
        module.decoder.lm_head.weight.data.copy_(self.head)


def test_the_bf16_copies_follow_what_a_callback_writes(tmp_path, device):
    settings = ["trainer.precision=bf16", "trainer.val_every=2", f"trainer.accelerator={device}", "model.hidden=64"]
    rows, plain = train(tmp_path / "blind", *settings, *own(Blinder)), train(tmp_path / "plain", *settings)
    assert_close(rows[1]["val/loss"], math.log(256))
    assert_close([row["train/loss"] for row in rows], [row["train/loss"] for row in plain], 1e-3)


class Sloppy(Watcher):
    def state_dict(self):
        return {"seen": np.float64(self.seen) if self.seen >= self.stop_at else 0}


def test_a_state_that_turns_unstorable_costs_no_checkpoint(tmp_path, capsys):
    with pytest.raises(SystemExit, match="Sloppy has a state_dict with more than"):
        train(tmp_path / "at_once", *own(Sloppy, stop_at=1, stopping_rank=9))
    train(tmp_path, *own(Sloppy, stop_at=3))
    assert "Saving without the state of the callback Sloppy" in capsys.readouterr().out
    assert train(tmp_path, f"resume={tmp_path}")[-1]["step"] == 4


def test_a_profile_that_early_stopping_cuts_short_is_written(tmp_path):
    train(tmp_path, *IMPATIENT, "debug=profile", "debug.profile_steps=5", "trainer.max_steps=50")
    assert (tmp_path / "profile.json").stat().st_size


class Unstorable(Callback):
    def state_dict(self):
        return {"callback": self}


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["+callbacks.own._target_=ideas.Missing"], r"callbacks.own \(ideas.Missing\) cannot be made(?s:.*)plugins="),
        (own(Watcher, stop_after=3), "unexpected keyword argument 'stop_after'"),
        (["+callbacks.own._target_=builtins.dict"], "must be a subclass of lightning.Callback"),
        ([f"+callbacks.own._target_={STOCK}.ModelCheckpoint"], "is not supported.*trainer.keep_best"),
        ([f"+callbacks.own._target_={STOCK}.EMAWeightAveraging"], "is not supported.*other weights"),
        (["callbacks=early_stopping", "callbacks.early_stopping.monitor=val_loss"], "val_loss.*such as val/loss"),
        (own(Unstorable), "more than tensors and plain values"),
    ],
)
def test_a_callback_that_cannot_work_is_refused_before_training(tmp_path, overrides, words):
    with pytest.raises(SystemExit, match=words):
        train(tmp_path, *overrides)
    assert not (tmp_path / "metrics.jsonl").exists()


def test_early_stopping_on_a_metric_that_is_not_logged_names_those_that_are(tmp_path):
    with pytest.raises(SystemExit, match=r"`val/los` which is not available.*`val/loss`"):
        train(tmp_path, "callbacks=early_stopping", "callbacks.early_stopping.monitor=val/los")
