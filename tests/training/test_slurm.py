"""On a real Slurm, which takes minutes: scripts/slurm-private .venv/bin/pytest tests/training/test_slurm.py"""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from moe.runs.paths import checkpoints_in
from tests.support import ROOT, SMALL, read_rows, read_summary, wait_for, without_timing

pytestmark = pytest.mark.skipif("MOE_PRIVATE_SLURM" not in os.environ, reason="runs under scripts/slurm-private")

STEPS = 70
RUN = [*SMALL, f"trainer.max_steps={STEPS}", "trainer.checkpoint_every=10"]
# A second a step, so that the run outlasts a limit of one minute.
SLOWLY = ["plugins=[slow.py]", "+callbacks.slow._target_=slow.Slow"]
SLOW = """
import time, lightning
class Slow(lightning.Callback):
    def on_train_batch_start(self, *_):
        time.sleep(1)
"""


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    (tmp_path / "slow.py").write_text(SLOW)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


def run(*command):
    result = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert result.returncode == 0, result.stdout
    return result.stdout


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uninterrupted")
    run("srun", "-n", 2, "--gpus-per-task=1", sys.executable, ROOT / "train.py", *RUN, f"hydra.run.dir={folder}")
    return without_timing(read_rows(folder))


def submit(*options):
    small = ["--nodes=1", "--ntasks-per-node=2", "--cpus-per-task=1", "--gpus-per-node=2"]
    return run("sbatch", "--parsable", *small, *options, ROOT / "scripts/slurm.sbatch", *RUN, *SLOWLY).strip()


def job_facts(job):
    return dict(re.findall(r"(\w+)=(\S*)", run("scontrol", "show", "job", job)))


def completed(job):
    """Its folder, how often it was started again, and what it printed."""
    wait_for(lambda: job_facts(job)["JobState"] in ("COMPLETED", "FAILED", "TIMEOUT", "CANCELLED"), 500, pause=1)
    output, (folder,) = Path(f"slurm-{job}.out").read_text(), Path("outputs").iterdir()
    assert job_facts(job)["JobState"] == "COMPLETED", output
    return folder, int(job_facts(job)["Restarts"]), output


def logged_steps():
    return max((file.read_text().count("\n") for file in Path().glob("outputs/*/metrics.jsonl")), default=0)


def test_a_job_outlasts_its_time_limit_and_is_not_trained_again(uninterrupted):
    folder, restarts, output = completed(submit("--time=1", "--signal=TERM@10"))
    assert restarts >= 1 and "Stopped by SIGTERM and saved" in output
    assert [row["step"] for row in read_rows(folder)] == [*range(1, STEPS + 1)]
    assert without_timing(read_rows(folder)) == uninterrupted
    assert "There is nothing to do" in completed(submit())[2]


def test_a_job_survives_a_requeue_and_a_killed_task(uninterrupted):
    job = submit()
    wait_for(lambda: logged_steps() >= 5, 200)
    run("scontrol", "requeue", job)
    wait_for(lambda: logged_steps() >= 34, 300)
    tasks = [line.split() for line in run("scontrol", "listpids", f"{job}.0").splitlines()[1:]]
    os.kill(next(int(pid) for pid, _, _, _, rank in tasks if rank == "1"), signal.SIGKILL)
    folder, restarts, output = completed(job)
    assert restarts == 2 and "Stopped by SIGTERM and saved" in output
    assert without_timing(read_rows(folder)) == uninterrupted


def test_a_submitit_sweep_outlasts_its_time_limit_and_skips_what_is_finished(uninterrupted):
    launcher = {"timeout_min": 2, "signal_delay_s": 40, "max_num_timeout": 20}
    sweep = ["moe", "train", "-m", "hydra/launcher=submitit_slurm", "hydra.sweep.dir=sweep", *RUN, *SLOWLY]
    sweep += ["trainer.devices=1,2", *(f"hydra.launcher.{key}={value}" for key, value in launcher.items())]
    run(*sweep)
    assert "Stopped by SIGTERM and saved" in "".join(log.read_text() for log in Path("sweep/.submitit").rglob("*.out"))
    assert [row["step"] for row in read_rows("sweep/0")] == [*range(1, STEPS + 1)]
    assert without_timing(read_rows("sweep/1")) == uninterrupted and read_summary("sweep/0")["finished"]

    def stamps():
        return [path.stat().st_mtime_ns for job in "01" for path in checkpoints_in(Path("sweep", job))]

    before = stamps()
    run(*sweep)
    assert stamps() == before
