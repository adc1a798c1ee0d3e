"""Every use of a private part of Lightning or torch.distributed. pyproject.toml bounds their versions."""

from datetime import timedelta
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.loops import _TrainingEpochLoop
from torch.distributed import ProcessGroup, distributed_c10d


class StepCallback(Callback):
    def on_step_end(self, trainer: Trainer, module: Any) -> None:
        """After a step and its validation, if it has one. Lightning has no hook at that moment."""


class _StepLoop(_TrainingEpochLoop):
    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        """Lightning's own rule knows neither the last step nor why the run stops."""
        return bool(self.trainer.lightning_module.validates)

    def on_advance_end(self, data_fetcher: Any) -> None:
        super().on_advance_end(data_fetcher)
        for callback in callbacks_of(self.trainer):
            if isinstance(callback, StepCallback):
                callback.on_step_end(self.trainer, self.trainer.lightning_module)

    def _broadcast_sigterm_tensor(self) -> None:
        """It would wait for the device in every step, for a handler that ours has replaced."""


def install_step_loop(trainer: Trainer, done: int) -> None:
    """Has `trainer` count on from optimizer step `done`, as if it had restored a checkpoint of its own."""
    trainer.fit_loop.epoch_loop = loop = _StepLoop(trainer, max_steps=trainer.max_steps)
    for steps in (loop.manual_optimization.optim_step_progress.total, loop.batch_progress.total):
        steps.ready = steps.completed = done
    loop._batches_that_stepped = done


def set_timeout(group: ProcessGroup, timeout: timedelta) -> None:
    """A mesh's groups do not take the timeout of the group that they are made from."""
    distributed_c10d._set_pg_timeout(timeout, group)


def callbacks_of(trainer: Any) -> list[Callback]:
    """The attribute is documented, but not declared."""
    return trainer.callbacks
