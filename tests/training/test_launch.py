"""Real processes: other launchers, and every way in which a run is cut short."""

import contextlib
import os
import signal
import socket
import sys
import time
from pathlib import Path

import pytest

from moe.commands.hydra_app import compose
from moe.errors import UserError
from moe.runs.checkpoint import verify_checkpoint
from moe.runs.paths import checkpoints_in
from moe.training.launch import devices
from tests.support import ROOT, SMALL, assert_close, finish, read_rows, start, train, wait_for
from tests.wandb_files import read_runs

ENDLESS = [*SMALL, "trainer.max_steps=1000000", "trainer.checkpoint_every=null", "trainer.val_every=null"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def torchrun_node(node, port):
    options = f"--nnodes=2 --nproc-per-node=1 --node-rank={node} --master-addr=127.0.0.1 --master-port={port}"
    return {"program": ("-m", "torch.distributed.run", *options.split(), "-m", "moe", "train")}


def slurm_task(node, port):
    slurm = {"NTASKS": 2, "STEP_NUM_TASKS": 2, "STEP_NUM_NODES": 2, "NODELIST": "127.0.0.1"}
    slurm |= {"PROCID": node, "NODEID": node, "LOCALID": 0}
    return {"env": {f"SLURM_{name}": str(value) for name, value in slurm.items()} | {"MASTER_PORT": str(port)}}


@pytest.mark.parametrize("launcher", [torchrun_node, slurm_task])
@pytest.mark.slow
def test_two_nodes_train_together(tmp_path, launcher):
    port = free_port()
    nodes = [start(*SMALL, "parallel=ep", "parallel.ep=2", cwd=tmp_path, **launcher(node, port)) for node in (0, 1)]
    outputs = [finish(node) for node in nodes]
    assert "shard 2, ep 2" in outputs[0] and "step 1/4" not in outputs[1]
    (folder,) = tmp_path.glob("outputs/*/*")
    for row, expected in zip(read_rows(folder), train(tmp_path / "alone"), strict=True):
        assert_close([row["train/loss"], row["train/grad_norm"]], [expected["train/loss"], expected["train/grad_norm"]])


def processes_of(folder):
    """Ids and command lines of the live processes that carry this test's mark in their environment."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if f"MOE_TEST_MARK={folder}\0".encode() in (process / "environ").read_bytes():
                found[int(process.name)] = (process / "cmdline").read_text()
    return found


@contextlib.contextmanager
def running(folder, *arguments):
    """A command that has logged a step. Afterwards, nothing that it started may be left."""
    if not Path("/proc/self/environ").exists():
        pytest.skip("finds processes through /proc")

    def as_under_nohup():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore it, and pass that on

    process = start(*ENDLESS, *arguments, cwd=folder, env={"MOE_TEST_MARK": str(folder)}, preexec_fn=as_under_nohup)
    try:
        wait_for(
            lambda: process.poll() is not None or any(f.stat().st_size for f in folder.rglob("metrics.jsonl")), 200
        )
        yield process
        wait_for(lambda: not processes_of(folder), 30)
    finally:
        for pid in processes_of(folder):
            os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("arguments", "advice"), [("", "moe train resume="), ("-m seed=0,1 trainer.devices=2", "with hydra.sweep.dir=")]
)
def test_sigterm_saves_and_exits(tmp_path, arguments, advice):
    with running(tmp_path, *arguments.split()) as process:
        process.send_signal(signal.SIGHUP)
        time.sleep(0.3)
        process.terminate()
        output = finish(process, status=143)
    (folder,) = (file.parent for file in tmp_path.rglob("metrics.jsonl"))  # a sweep starts no other job
    assert [verify_checkpoint(path).step for path in checkpoints_in(folder)] == [read_rows(folder)[-1]["step"]]
    assert f"{advice}{folder.parent if arguments else folder}\n" in output and "Traceback" not in output


@pytest.mark.parametrize("arguments", ["", "-m seed=0,1 trainer.devices=2"])
@pytest.mark.slow
def test_ctrl_c_leaves_no_process_and_closes_the_wandb_run(tmp_path, arguments):
    with running(tmp_path, "logger=wandb", *arguments.split()) as process:
        os.killpg(process.pid, signal.SIGINT)
        output = finish(process, status=130)
    (folder,) = (file.parent for file in tmp_path.rglob("metrics.jsonl"))
    assert "Traceback" not in output and "No checkpoint is saved" in output and output.endswith("Interrupted.\n")
    (run,) = read_runs(folder)
    assert [row["_step"] for row in run.history] == [row["step"] for row in read_rows(folder)]


HANG = """
import time, lightning
class Hang(lightning.Callback):
    def on_fit_start(self, trainer, module):
        time.sleep(6 * trainer.global_rank)  # a slow start is no hang
    def on_train_batch_start(self, trainer, *_):
        if (trainer.global_rank, trainer.global_step) == (1, 2):
            wait_for_nothing()
def wait_for_nothing():
    time.sleep(1000)
"""


@pytest.mark.slow
def test_a_hung_rank_ends_the_run_with_every_stack(tmp_path):
    (tmp_path / "hang.py").write_text(HANG)
    hang = ["plugins=[hang.py]", "+callbacks.hang._target_=hang.Hang", "parallel.timeout=5", "hydra.run.dir=run"]
    with running(tmp_path, "trainer.devices=2", *hang) as process:
        output = finish(process, status=1)
    first, second = ((tmp_path / f"run/stacks/rank-{rank}.txt").read_text() for rank in (0, 1))
    assert "training_step" in first and "wait_for_nothing" in second and len(read_rows(tmp_path / "run")) == 2
    assert "parallel.timeout" in (tmp_path / "run/error.txt").read_text() and "Traceback" not in output


@pytest.mark.slow
def test_a_short_soak(tmp_path):
    output = finish(start("--kills=1", program=(ROOT / "scripts/soak.py",), cwd=tmp_path))
    assert "12 rows" in output and "equal the uninterrupted run's" in output


def test_a_slurm_task_that_sees_only_its_own_gpu_takes_it(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | slurm_task(0, 1)["env"])
    os.environ.update(SLURM_STEP_NUM_NODES="1", SLURM_PROCID="1", SLURM_LOCALID="1", SLURM_GPUS_ON_NODE="2")
    monkeypatch.setitem(devices._ACCELERATORS, "cuda", devices._Kind("GPU", lambda: 1, "nccl"))
    config = devices.resolve_device(compose([]))
    assert config.trainer.devices == 2 and str(devices.own_device(config)) == "cuda:0"
    assert len(set(devices.node_devices(config))) == 2  # so that the plan gives each rank a whole GPU's memory
    os.environ["SLURM_GPUS_ON_NODE"] = "1"
    with pytest.raises(UserError, match="sees 1 GPU"):
        devices.resolve_device(compose([]))


def test_a_rank_that_dies_ends_the_run(tmp_path):
    with running(tmp_path, "parallel=ep", "trainer.devices=2") as process:
        ranks = sorted(pid for pid, command in processes_of(tmp_path).items() if "spawn_main" in command)
        os.kill(ranks[1], signal.SIGKILL)
        assert "Rank 1 was killed by SIGKILL" in finish(process, status=1)


# A backlog keeps gloo's threads behind the main thread, as a busy machine can.
SLOW_GLOO = """
import contextlib, os, sys, weakref
import torch, torch.distributed as dist
from moe.commands.hydra_app import compose
from moe.training.launch.ranks import launch

os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
groups, sent = [], weakref.WeakSet()
source, target = torch.rand(2, 1_000_000)

def work(config):
    groups.append(dist.group.WORLD)  # as DTensor's caches do
    for _ in range(800):
        tensor = source.detach()
        sent.add(tensor)
        dist.all_gather([target], tensor, async_op=True)
    del tensor
    ending()

for ending in (lambda: None, sys.exit):
    with contextlib.suppress(SystemExit):
        launch(work, compose(["parallel=fsdp", "trainer.accelerator=cpu"]))
    print("still held:", len(sent))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the wait reads threads' states from /proc")
def test_gloo_holds_no_tensor_when_a_rank_ends(tmp_path):
    """Freeing one while Python shuts down would abort the process."""
    output = finish(start(program=("-c", SLOW_GLOO), cwd=tmp_path))
    assert output.splitlines() == ["still held: 0"] * 2
