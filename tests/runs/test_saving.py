"""Saves in the background, and what a checkpoint may leave out."""

import os
import signal
import threading
from pathlib import Path

import pytest

from moe import load_model
from moe.runs.checkpoint import TensorReader, saving
from moe.runs.folder import RunFolder
from moe.runs.paths import checkpoint_path, checkpoints_in, step_of
from moe.training.module import LanguageModel
from tests.runs.stored import EIGHT, tensor_files
from tests.support import assert_close, read_rows, read_summary, train


def test_training_goes_on_during_a_save_and_does_not_change_it(whole, tmp_path, monkeypatch):
    moved_on, write = threading.Event(), saving._Save._write

    def write_late(save):
        assert moved_on.wait(60)
        write(save)

    def note_the_step(module, *_):
        if module.global_step == 3:
            moved_on.set()

    monkeypatch.setattr(saving._Save, "_write", write_late)
    monkeypatch.setattr(LanguageModel, "on_train_batch_start", note_the_step)
    train(tmp_path / "late", *EIGHT)
    train(tmp_path / "at-once", *EIGHT, "trainer.max_steps=2", "optim.decay_steps=8")
    late, at_once = (checkpoint_path(tmp_path / name, 2) for name in ("late", "at-once"))
    assert tensor_files(late) == tensor_files(at_once)


def test_ctrl_c_during_a_save_is_an_interruption(tmp_path, monkeypatch, capsys):
    checksums = saving._Save._checksums

    def interrupted(save, *arguments):
        if save.progress.step == 4:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            assert save.abandoned.wait(60)
        return checksums(save, *arguments)

    monkeypatch.setattr(saving._Save, "_checksums", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(SystemExit, match="130"):
        train(tmp_path, "trainer.checkpoint_every=2")
    signal.signal(signal.SIGINT, before)
    assert os.listdir(tmp_path / "checkpoints") == ["step-00000002"]  # noqa: PTH208
    assert f"is of step 2. To go on: moe train resume={tmp_path}" in capsys.readouterr().out


def test_weights_that_are_not_finite_are_not_saved(tmp_path):
    with pytest.raises(SystemExit, match="diverged at step"):
        train(tmp_path, "optim.lr=1e39", "trainer.checkpoint_every=1")
    assert not checkpoints_in(tmp_path)


def test_a_full_disk_in_mid_run_names_the_file_and_the_way_on(tmp_path, monkeypatch, capsys):
    append = RunFolder.append

    def fill_up(folder, row, load):
        if row["step"] == 3:
            (tmp_path / "metrics.jsonl").unlink()
            (tmp_path / "metrics.jsonl").symlink_to("/dev/full")
        append(folder, row, load)

    if not Path("/dev/full").exists():
        pytest.skip("needs /dev/full")
    monkeypatch.setattr(RunFolder, "append", fill_up)
    monkeypatch.setattr(RunFolder, "flush", lambda folder: None)
    with pytest.raises(SystemExit, match=r"metrics.jsonl: No space left on device. Make room"):
        train(tmp_path, "trainer.checkpoint_every=2")
    assert "is of step 2. To go on" in capsys.readouterr().out


def test_weights_alone_load_and_do_not_resume(whole, tmp_path):
    train(tmp_path, *EIGHT, "trainer.checkpoint=weights")
    assert_close(load_model(tmp_path).state_dict(), load_model(whole).state_dict(), tolerance=0)
    assert TensorReader(checkpoint_path(tmp_path, 8)).shape("optim.lm_head.weight.exp_avg") is None
    with pytest.raises(SystemExit, match=r"trainer.checkpoint=weights.*init_from="):
        train(tmp_path, *EIGHT, "trainer.max_steps=9", f"resume={tmp_path}")
    assert [step_of(path) for path in checkpoints_in(tmp_path)] == [2, 4, 6, 8]


def test_a_run_without_checkpoints_finishes_once(tmp_path):
    rows = train(tmp_path, "trainer.checkpoint=none", "resume=auto")
    assert read_summary(tmp_path)["finished"] and not (tmp_path / "checkpoints").exists()
    train(tmp_path, "trainer.checkpoint=none", "resume=auto")
    assert read_rows(tmp_path) == rows
    with pytest.raises(SystemExit, match="nothing to keep"):
        train(tmp_path, "trainer.checkpoint=none", "trainer.keep_best=true")
