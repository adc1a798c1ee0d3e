"""Ending a run whose ranks wait for each other in vain, with each rank's stack in its folder."""

import contextlib
import faulthandler
import math
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any, Self

from lightning import Callback

from moe.config.layout import ParallelConfig
from moe.errors import escaped
from moe.parallel.collectives import gather_from_ranks, on_every_rank, rank
from moe.runs.failure import record_failure
from moe.training.launch.ranks import HUNG

_GRACE_SECONDS = 3  # for the other ranks to write their stacks, before this one's exit makes them fail


class Watchdog(Callback):
    """It comes last, so that its clock restarts just after the ranks have met, and runs out on all at once.

    faulthandler writes the stack, since it can while a rank holds the interpreter's lock.
    """

    def __init__(self, parallel: ParallelConfig, folder: Path) -> None:
        self._parallel, self._path = parallel, folder / f"rank-{rank()}.txt"
        self._deadline, self._closed = math.inf, threading.Event()

    def __enter__(self) -> Self:
        def create() -> None:
            self._path.parent.mkdir(exist_ok=True)
            self._file = self._path.open("x")

        on_every_rank(create)
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()
        return self

    def __exit__(self, *_: Any) -> None:
        self._closed.set()
        faulthandler.cancel_dump_traceback_later()
        self._file.close()
        with contextlib.suppress(OSError):  # the last rank to leave removes the folder
            if not self._path.stat().st_size:
                self._path.unlink()
                self._path.parent.rmdir()

    def on_train_start(self, *_: Any) -> None:
        gather_from_ranks(None)
        self._restart()

    def on_train_batch_end(self, *_: Any) -> None:
        self._restart()

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self._restart()

    def _restart(self) -> None:
        self._deadline = time.monotonic() + self._parallel.timeout_seconds + _GRACE_SECONDS
        faulthandler.dump_traceback_later(self._parallel.timeout_seconds, file=self._file)

    def _watch(self) -> None:
        while not self._closed.wait(0.5):
            if time.monotonic() > self._deadline:
                message = (
                    f"No step ended within parallel.timeout={self._parallel.timeout}. Each rank's stack is in "
                    f"{self._path.parent}.\nRaise it if a step or a save takes that long. resume= goes on from the "
                    "newest checkpoint."
                )
                record_failure(self._path.parents[1], message)
                print(f"Rank {rank()}: {escaped(message)}", file=sys.stderr, flush=True)
                os._exit(HUNG)
