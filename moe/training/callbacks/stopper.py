"""Ending a run before `trainer.max_steps`: on SIGTERM, at `trainer.max_time`, for a callback or a failed save."""

import enum
import signal
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from lightning import Callback, Trainer

from moe.parallel.collectives import host_group, world_size


class Stop(enum.IntEnum):
    """Where ranks have different reasons, the highest holds."""

    NO = 0
    MAX_TIME = 1
    CALLBACK = 2
    SIGTERM = 3
    FAILED_SAVE = 4

    @property
    def word(self) -> str | None:
        """As summary.json and the manifest have it."""
        return self.name.lower() if self else None

    @property
    def finishes(self) -> bool:
        """Such a run validates once more, and counts as finished. A SIGTERM leaves no time for that."""
        return self in (Stop.MAX_TIME, Stop.CALLBACK)


class Stopper(Callback):
    """Sets the module's `stop`. It comes after the user's callbacks, so that it sees what they ask for."""

    def __init__(self, max_seconds: int | None, save_failed: Callable[[], bool]) -> None:
        self.max_seconds, self.save_failed, self.terminated = max_seconds, save_failed, False
        self._earlier_seconds, self._started = 0.0, time.monotonic()

    @property
    def seconds(self) -> float:
        """Of this run's loop, those before a resume included."""
        return self._earlier_seconds + time.monotonic() - self._started

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self.seconds}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._earlier_seconds = float(state_dict["seconds"])

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        # In place of Lightning's handler, which exits without saving. Lightning puts the original back at the end.
        signal.signal(signal.SIGTERM, self._on_sigterm)
        self._started = time.monotonic()
        self._decide(trainer, module)

    def _on_sigterm(self, *_: Any) -> None:
        self.terminated = True

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        self._decide(trainer, module)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if not module.stop:
            self._decide(trainer, module)

    def _decide(self, trainer: Trainer, module: Any) -> None:
        reasons = {
            Stop.FAILED_SAVE: self.save_failed(),
            Stop.SIGTERM: self.terminated,
            Stop.CALLBACK: trainer.should_stop,
            Stop.MAX_TIME: self.max_seconds is not None and self.seconds >= self.max_seconds,
        }
        stop = max((reason for reason, holds in reasons.items() if holds), default=Stop.NO)
        if world_size() > 1:  # a reason reaches ranks at different moments, or only one; all must stop at one step
            highest = torch.tensor(int(stop))  # on the host, which then need not wait for the device
            dist.all_reduce(highest, dist.ReduceOp.MAX, host_group())
            stop = Stop(int(highest))
        module.stop, trainer.should_stop = stop, bool(stop)
