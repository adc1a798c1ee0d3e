import csv
import time

import pytest
import wandb

from moe.training.callbacks import wandb_run
from tests.support import train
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
    for logged, row in zip(first.history + second.history, rows, strict=True):
        assert {name: logged["_step" if name == "step" else name] for name in row} == row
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


@pytest.mark.parametrize(("machine", "found"), [("127.0.0.1:9", True), ("another.example", False)])
def test_credentials_from_wandb_login(tmp_path, monkeypatch, machine, found):
    (tmp_path / "netrc").write_text(f"machine {machine}\n  login user\n  password {'0' * 40}\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert wandb_run._has_credentials() == found


def test_with_credentials_it_asks_for_an_online_run(tmp_path, monkeypatch):
    asked, init = [], wandb.init
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    monkeypatch.setattr(wandb, "init", lambda **options: asked.append(options) or init(mode="disabled"))
    train(tmp_path, "logger=wandb", "logger.project=mine")
    assert [(each["mode"], each["project"], each["resume"]) for each in asked] == [("online", "mine", "allow")]
