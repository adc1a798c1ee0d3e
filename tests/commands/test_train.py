"""The command line, as a user types it."""

import json
import signal

import pytest
import torch
from filelock import FileLock

from moe.commands.hydra_app import ROOT
from moe.commands.main import main
from moe.training.module import LanguageModel
from tests.support import SMALL, finish, read_rows, start, train
from tests.wandb_files import read_runs


def test_help_lists_every_group_and_recipe():
    output = finish(start("--help"))
    for group in [*(ROOT / "conf").glob("*/"), ROOT / "recipes"]:
        if group.name != "hydra":
            options = ", ".join(sorted(file.stem for file in group.glob("*.yaml")))
            assert f"{'recipe' if group.name == 'recipes' else group.name}: {options}" in output
    assert "moe train moe=glm45 backend=sonicmoe" in output


@pytest.mark.parametrize(
    ("override", "words"),
    [("topk.kk=2", "Did you mean topk.k"), ("topk.k=200", "topk.k=200"), ("data.path=é (1).txt", "é (1).txt")],
)
def test_a_mistake_gets_a_few_lines_and_leaves_no_folder(tmp_path, override, words):
    output = finish(start(override, cwd=tmp_path), status=1)
    assert words in output and "Traceback" not in output and len(output.splitlines()) <= 3
    assert not list(tmp_path.glob("outputs/*/*"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("trian", "no command 'trian'"),
        (
            "train moe=glm45 backend=sonicmoe trainer.accelerator=cpu",
            "Hopper.*on the CPU.\nbackend=grouped_mm will run",
        ),
        ("train balance=null", "balance=none"),
        ("train hydra.run.dir=/dev/null/run", "Not a directory"),
        ("train recipe=smoke logger.project=a/b", "wandb refuses"),
        ("train recipe=sweep_router hydra.run.dir=mine", "Use hydra.sweep.dir"),
        ("train trainer.num_nodes=2", "needs torchrun or srun"),
        ("train model.vocab_size=100", "model.vocab_size=100 is below"),
        ("train data.path=missing.txt", "cannot read missing.txt"),
        pytest.param(
            "train trainer.accelerator=cuda",
            "sees no GPU",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU"),
        ),
    ],
)
def test_what_cannot_run_says_why(tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=words):
        main(arguments.split())


def test_a_failure_is_recorded_only_in_the_runs_own_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("moe.training.launch.ranks._spawn", lambda work, config: work(config))
    with pytest.raises(SystemExit, match="diverged"):
        train(tmp_path / "own", "optim.lr=1e30")
    assert "diverged" in (tmp_path / "own/error.txt").read_text()

    (tmp_path / "0").mkdir()
    with FileLock(tmp_path / "0/.lock"), pytest.raises(SystemExit, match=r"1 job\(s\) failed"):
        main(["train", "-m", *SMALL, f"hydra.sweep.dir={tmp_path}"])
    assert not (tmp_path / "0/error.txt").exists()


def test_a_repeated_sweep_skips_resumes_and_refuses(tmp_path, monkeypatch, capsys):
    def stop_the_second_job(module, *_):
        if (module.config.seed, module.global_step) == (1, 1):
            signal.raise_signal(signal.SIGTERM)

    def described(job):
        return json.loads((tmp_path / job / "run.json").read_text())

    monkeypatch.setattr("moe.training.launch.ranks._spawn", lambda work, config: work(config))
    sweep = ["train", "-m", *SMALL, f"hydra.sweep.dir={tmp_path}"]
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(LanguageModel, "on_train_batch_start", stop_the_second_job)
        main([*sweep, "seed=0,1,2"])
    finished, stopped = read_rows(tmp_path / "0"), described("1")
    capsys.readouterr()
    main([*sweep, "seed=0,1,2"])
    output = capsys.readouterr().out
    assert (
        "0 is finished" in output and "step-00000002 after step 2" in output and read_rows(tmp_path / "0") == finished
    )
    assert [[row["step"] for row in read_rows(tmp_path / job)] for job in "12"] == [[1, 2, 3, 4]] * 2
    assert [described(job)["config"]["resume"] is None for job in "012"] == [True, False, True]

    with pytest.raises(SystemExit, match=r"2 job\(s\) failed"):
        main([*sweep, "seed=0,1", "optim.lr=0.01"])
    assert "optim.lr=0.01 (the folder has 0.003)" in capsys.readouterr().err and not list(tmp_path.glob("*/error.txt"))

    main(["train", f"resume={tmp_path / '1'}", "trainer.max_steps=5"])  # alone, it stays in its sweep
    assert (described("1")["sweep"], described("1")["id"]) == (stopped["sweep"], stopped["id"])
    assert "seed=1" in described("1")["overrides"]


@pytest.mark.slow
def test_a_sweep_leaves_one_wandb_run_per_job(tmp_path):
    small = [override for override in SMALL if not override.startswith("logger")]
    output = finish(start("-m", "balance.aux_coeff=0,0.01", "router=softmax,sigmoid", *small, cwd=tmp_path))
    folders = sorted(tmp_path.glob("multirun/*/*/*/"))
    assert output.endswith(f"moe report {folders[0].parent.relative_to(tmp_path)}\n")
    runs = [run for folder in folders for run in read_runs(folder)]

    grid = [(coefficient, score) for coefficient in (0, 0.01) for score in ("softmax", "sigmoid")]
    assert [(run.config["balance"]["aux_coeff"], run.config["router"]["score"]) for run in runs] == grid
    assert all(run.name.startswith(f"balance.aux_coeff={c} router={s}") for run, (c, s) in zip(runs, grid, strict=True))
    curves = [[row["train/aux_loss"] for row in run.history] for run in runs]
    assert curves == [[row["train/aux_loss"] for row in read_rows(folder)] for folder in folders]
    assert len({tuple(curve) for curve in curves}) == len({run.id for run in runs}) == 4 and len(curves[0]) == 4
    assert len({run.group for run in runs}) == 1 and runs[0].group and {run.exit_code for run in runs} == {0}


@pytest.mark.slow
def test_a_failed_job_on_two_ranks_stops_no_other(tmp_path):
    (tmp_path / "returns.py").write_text(
        "from hydra.experimental.callback import Callback\n"
        "class Print(Callback):\n"
        "    def on_job_end(self, config, job_return, **_):\n"
        "        print('returned', job_return._return_value)\n"
    )
    sweep = [
        "-m",
        "data.path=missing.txt,null",
        "parallel=ep",
        "trainer.devices=2",
        f"hydra.sweep.dir={tmp_path}/sweep",
    ]
    callback = "+hydra.callbacks.print._target_=returns.Print"
    process = start(*SMALL, *sweep, "logger=wandb", callback, env={"PYTHONPATH": str(tmp_path)})
    output = finish(process, status=1)
    assert "1 job(s) failed" in output and "Traceback" not in output
    assert "cannot read missing.txt" in (tmp_path / "sweep/0/error.txt").read_text()

    (run,), summary = read_runs(tmp_path / "sweep/1"), json.loads((tmp_path / "sweep/1/summary.json").read_text())
    assert len(run.history) == 4 and f"returned {summary['val/loss']}" in output
