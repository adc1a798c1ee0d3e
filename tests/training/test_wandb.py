import csv
import shutil
import time

import pytest
import wandb

from moe.runs.paths import checkpoint_path
from tests.support import train
from tests.training.wandb_server import serving
from tests.wandb_files import read_runs


@pytest.fixture(autouse=True)
def fresh_wandb():
    yield
    wandb.teardown()


def test_without_credentials_it_logs_offline_and_a_resume_continues_the_run(tmp_path, capsys):
    train(tmp_path, "logger=wandb", "trainer.max_steps=2")
    (line,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("wandb")]
    assert "no credentials" in line and f"wandb sync {tmp_path}/wandb/offline-run-" in line
    wandb.teardown()
    time.sleep(1)  # its folders are named by the second
    rows = train(tmp_path, "logger=wandb", f"resume={tmp_path}")

    first, second = read_runs(tmp_path)
    assert first.id == second.id and first.config["backend"]["name"] == "grouped_mm"
    assert_same_curves(first.history + second.history, rows)
    (picture,) = tmp_path.glob(f"wandb/offline-*/files/{second.history[-1]['moe/expert_load.path']}")
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_several_loggers_get_the_same_rows_and_wandb_its_tags_and_notes(tmp_path):
    rows = train(tmp_path, "logger=[csv,wandb,tensorboard]", "logger.tags=[base,2025]", "logger.notes=wider")
    (run,) = read_runs(tmp_path)
    with (tmp_path / "metrics.csv").open() as file:
        assert [float(row["train/loss"]) for row in csv.DictReader(file)] == [row["train/loss"] for row in rows]
    assert [row["train/loss"] for row in run.history] == [row["train/loss"] for row in rows]
    assert (sorted(run.tags), run.notes) == (["2025", "base"], "wider") and list(tmp_path.glob("tensorboard/events*"))


def test_a_server_that_does_not_answer_does_not_stop_the_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)  # for a closed port on this machine
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "2")
    train(tmp_path, "logger=wandb")
    assert "wandb is offline (could not connect" in capsys.readouterr().out
    assert [len(run.history) for run in read_runs(tmp_path)] == [4]


@pytest.fixture
def server(tmp_path, monkeypatch):
    """With credentials as `wandb login` stores them, in a file that others may read."""
    with serving() as server:
        host = f"127.0.0.1:{server.server_port}"
        (tmp_path / ".netrc").write_text(f"machine {host}\n  login user\n  password {'0' * 40}\n")
        (tmp_path / ".netrc").chmod(0o644)
        monkeypatch.delenv("NETRC")
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://{host}")
        monkeypatch.chdir(tmp_path)
        wandb.teardown()
        yield server
        wandb.teardown()


def assert_same_curves(history, rows):
    for logged, row in zip(history, rows, strict=True):
        assert {name: logged["_step" if name == "step" else name] for name in row} == row


def test_online_curves_equal_the_rows_after_a_stop_and_after_a_crash(server, tmp_path):
    folder, settings = tmp_path / "run", ["logger=wandb", "trainer.keep_checkpoints=null"]
    train(folder, *settings, "trainer.max_steps=2")
    (first,) = server.runs.values()
    del first[1:]  # as if the last upload had failed
    rows = train(folder, *settings, f"resume={folder}")
    assert len(server.runs) == 1
    assert_same_curves(first, rows)

    shutil.rmtree(checkpoint_path(folder, 4))  # which leaves steps 3 and 4 dead
    rows = train(folder, *settings, "optim.lr=0.01", f"resume={folder}")
    _, second = server.runs.values()
    assert_same_curves(second, rows)


@pytest.mark.parametrize(("mode", "offline_runs"), [("offline", 1), ("disabled", 0)])
def test_wandbs_own_settings_keep_a_run_from_its_server(server, tmp_path, mode, offline_runs):
    (tmp_path / "wandb").mkdir()
    (tmp_path / "wandb/settings").write_text(f"[default]\nmode = {mode}\n")  # as `wandb MODE` writes it
    train(tmp_path / "run", "logger=wandb", "trainer.max_steps=1")
    assert not server.runs and len(read_runs(tmp_path / "run")) == offline_runs
