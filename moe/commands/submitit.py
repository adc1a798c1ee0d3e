"""A sweep's job that Hydra's submitit launcher has started, on a node of its own."""

import contextlib
import signal
from collections.abc import Iterator
from multiprocessing import resource_tracker
from typing import Any

from moe.training.launch.console import configure_console


@contextlib.contextmanager
def saving_before_requeue() -> Iterator[None]:
    """Slurm warns of the time limit with SIGUSR2, at which submitit would requeue the job and exit at once."""
    configure_console()
    requeue: Any = signal.getsignal(signal.SIGUSR2)
    ignore_sigterm, warned = signal.getsignal(signal.SIGTERM), False

    def stop(*_: Any) -> None:
        nonlocal warned
        if signal.getsignal(signal.SIGTERM) is ignore_sigterm:  # no step is running, so there is nothing to save
            requeue(signal.SIGUSR2, None)
        else:
            warned = True
            signal.raise_signal(signal.SIGTERM)

    # The warning reaches every process of the job. This helper of the ranks' launcher inherits that it is ignored.
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    resource_tracker.ensure_running()
    signal.signal(signal.SIGUSR2, stop)
    try:
        yield
    except SystemExit:
        if warned:
            requeue(signal.SIGUSR2, None)
        raise
    finally:
        signal.signal(signal.SIGUSR2, requeue)
