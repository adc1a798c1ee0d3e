"""Starting a job's ranks with torch elastic, or joining those that torchrun or Slurm started."""

import contextlib
import logging
import os
import signal
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from moe.config.schema import Config
from moe.errors import RankFailed, UserError, require
from moe.parallel.gloo import wait_for_idle_gloo
from moe.plugins import load_plugins
from moe.training.launch.console import configure_console
from moe.training.launch.devices import collectives_backend, collectives_timeout, own_device, resolve_device
from moe.training.launch.environment import launched_ranks

T = TypeVar("T")

TERMINATED = 128 + signal.SIGTERM  # the exit status of a run that saved and stopped
HUNG = 124  # and of a rank that waited for longer than parallel.timeout
_SAVE_SECONDS = "600"  # after SIGTERM, for the ranks to finish their step and save
_CLOSE_SECONDS = 20  # after Ctrl-C


def launch(work: Callable[[Config], T], config: Config, *, isolate: bool = False) -> T:
    """Runs `work` on every rank, with the process group up, and returns rank 0's result.

    `isolate` gives even a lone rank a process of its own, so that a crash cannot take a sweep with it.
    """
    if launched_ranks():
        require(
            not isolate,
            "--multirun starts each job's processes itself. Run it without torchrun or srun, and set trainer.devices.",
        )
        return _run_rank(work, resolve_device(config))
    require(
        config.trainer.num_nodes == 1,
        f"trainer.num_nodes={config.trainer.num_nodes} needs torchrun or srun to start the command on every node. "
        "scripts/slurm.sbatch is an example.",
    )
    config = resolve_device(config)
    return _spawn(work, config) if isolate or config.layout.sharded else work(config)


def _run_rank(work: Callable[[Config], T], config: Config) -> T:
    configure_console(int(os.environ["RANK"]))
    load_plugins(config.plugins)
    if not config.layout.sharded:
        return work(config)
    device, backend = own_device(config), collectives_backend(config)
    torch.get_device_module(device).set_device(device)
    dist.init_process_group(
        backend, device_id=device if backend == "nccl" else None, timeout=collectives_timeout(config)
    )
    try:
        result = work(config)
        dist.destroy_process_group()  # not after an error: it could wait for ranks that never come
        return result
    finally:
        wait_for_idle_gloo()


def _spawned_rank(work: Callable[[Config], T], config: Config) -> T:
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # submitit's warning, which the launcher passes on as SIGTERM
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // config.trainer.devices))
    try:
        with _ended_by_sigint():
            return _run_rank(work, config)
    except (UserError, OSError) as error:  # the launcher learns only the name of the class
        raise UserError(str(error)) from error


@contextlib.contextmanager
def _ended_by_sigint() -> Iterator[None]:
    """Ctrl-C, or the launcher's death, ends a rank even inside a collective. The first may close its loggers before."""
    if os.environ["RANK"] != "0":
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        yield
        return

    def interrupt(*_: Any) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the launcher repeats the terminal's
        raise KeyboardInterrupt

    def insist() -> None:
        while os.read(signals, 1)[0] != signal.SIGINT:
            pass
        time.sleep(_CLOSE_SECONDS)
        os._exit(128 + signal.SIGINT)

    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    threading.Thread(target=insist, name="sigint", daemon=True).start()
    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    except KeyboardInterrupt:  # torch would take it for success
        sys.exit(128 + signal.SIGINT)


def _spawn(work: Callable[[Config], T], config: Config) -> T:
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher import LaunchConfig, elastic_launch

    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", _SAVE_SECONDS)
    for name in ("torch.distributed.elastic", "torch.multiprocessing"):  # they would repeat the error, at length
        logging.getLogger(name).setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory(prefix="moe-ranks-") as error_files, _signal_handlers_restored():
        elastic = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=config.trainer.devices,
            run_id=uuid.uuid4().hex,
            rdzv_backend="c10d",
            rdzv_endpoint="127.0.0.1:0",
            local_addr="127.0.0.1",
            max_restarts=0,
            signals_to_handle="SIGTERM,SIGINT",  # its handler for SIGHUP would undo nohup
            logs_specs=DefaultLogsSpecs(log_dir=error_files),
        )
        try:
            return elastic_launch(elastic, _spawned_rank)(work, config)[0]
        except SignalException as error:  # an Exception would end only this job of a sweep
            raise KeyboardInterrupt() if error.sigval == signal.SIGINT else SystemExit(TERMINATED) from None
        except ChildFailedError as error:
            raise _explain(*error.get_first_failure()) from None


def _explain(rank: int, failure: Any) -> BaseException:
    if failure.exitcode == TERMINATED:
        return SystemExit(TERMINATED)
    if failure.exitcode in (-signal.SIGINT, 128 + signal.SIGINT):
        return KeyboardInterrupt()
    if failure.exitcode == HUNG:
        return RankFailed(
            "No step ended within parallel.timeout. Each rank's stack is in the run's folder, in stacks/."
        )
    if not isinstance(failure.message, dict):
        how = f"was killed by {failure.signal_name()}" if failure.exitcode < 0 else f"exited with {failure.exitcode}"
        return RankFailed(f"Rank {rank} {how}.")
    kind, _, message = failure.message["message"].partition(": ")
    if kind == UserError.__name__:
        return UserError(message)
    return RankFailed(f"Rank {rank} failed:\n{failure.message['extraInfo']['py_callstack']}")


@contextlib.contextmanager
def _signal_handlers_restored() -> Iterator[None]:
    """torch elastic leaves its own behind."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
