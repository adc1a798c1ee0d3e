"""`debug=profile`: a trace of a few steps, and where their time goes. For the first rank."""

import logging
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from torch.autograd import DeviceType
from torch.profiler import profile

from moe.atomic import replacing
from moe.config.trainer import DebugConfig

log = logging.getLogger(__name__)

_SHOWN = 15


class StepProfiler(Callback):
    """It waits for the device between the phases of a traced step, so that each is timed alone."""

    def __init__(self, config: DebugConfig, folder: Path) -> None:
        self.config, self.path = config, folder / "profile.json"
        self.phases: dict[str, float] = {"forward and backward": 0.0, "optimizer": 0.0}  # seconds
        self.profile: profile | None = None

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        steps, done = self.config.profile_steps or 0, trainer.global_step
        self.first = max(done, min(done + self.config.profile_after, trainer.max_steps - steps)) + 1
        self.last = min(self.first + steps - 1, trainer.max_steps)

    def on_train_batch_start(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if trainer.global_step + 1 == self.first:
            self._wait(module)
            self.profile = profile(acc_events=True)
            self.profile.start()
        if self.profile is not None:
            self.since = self._wait(module)

    def on_before_optimizer_step(self, trainer: Trainer, module: Any, *_: Any) -> None:
        self._end_phase("forward and backward", module)

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        self._end_phase("optimizer", module)
        if trainer.global_step == self.last or trainer.should_stop:
            self.on_train_end(trainer, module)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        if self.profile is not None:
            traced, self.profile = self.profile, None
            traced.stop()
            with replacing(self.path) as partial:
                traced.export_chrome_trace(str(partial))
            log.info(self._describe(traced, trainer.global_step - self.first + 1, module.device.type == "cuda"))

    def on_exception(self, *_: Any) -> None:
        if self.profile is not None:
            self.profile.stop()

    def _end_phase(self, phase: str, module: Any) -> None:
        if self.profile is not None:
            start, self.since = self.since, self._wait(module)
            self.phases[phase] += self.since - start

    @staticmethod
    def _wait(module: Any) -> float:
        torch.get_device_module(module.device).synchronize(module.device)
        return time.perf_counter()

    def _describe(self, traced: profile, steps: int, on_gpu: bool) -> str:
        work: Counter[str] = Counter()  # microseconds
        for event in traced.events():
            if not event.is_user_annotation and (event.device_type == DeviceType.CUDA) == on_gpu:
                work[event.name] += event.self_device_time_total if on_gpu else event.self_cpu_time_total
        total, busy = sum(self.phases.values()), work.total() / 1e6

        def line(name: str, seconds: float) -> str:
            return f"  {1000 * seconds / steps:9.2f} ms {seconds / total:6.1%}  {name[:90]}"

        return "\n".join(
            [
                f"Where a step's {1000 * total / steps:.1f} ms go, as the mean of {steps} from step {self.first} on:",
                *(line(name, seconds) for name, seconds in self.phases.items()),
                f"By {'kernel' if on_gpu else 'operator'}, which together take {busy / total:.0%} of it:",
                *(line(name, microseconds / 1e6) for name, microseconds in work.most_common(_SHOWN)),
                f"The trace, for Perfetto or chrome://tracing: {self.path}",
            ]
        )
