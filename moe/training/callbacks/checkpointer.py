"""Restoring a run at its start, and saving it."""

import contextlib
import io
import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import EarlyStopping
from torch import Tensor

from moe.config.schema import Config
from moe.data.tokenizer import load_tokenizer
from moe.errors import require
from moe.model.lora.adapters import base_names
from moe.parallel.collectives import on_first_rank
from moe.runs.checkpoint import BackgroundSaver
from moe.runs.folder import RunFolder
from moe.runs.manifest import CALLBACKS, Progress
from moe.runs.paths import checkpoint_path
from moe.runs.state import (
    NOT_PLAIN,
    is_plain,
    random_state,
    read_callback_states,
    restore_state,
    training_state,
    weights_state,
)
from moe.runs.stored_model import carried_origin
from moe.training.internals import StepCallback, callbacks_of

log = logging.getLogger(__name__)


class Checkpointer(StepCallback):
    """Saves when due, when the run stops, and with `trainer.keep_best` at a new lowest validation loss.

    It comes before the user's callbacks, so that those start with the restored weights and their own state.
    """

    def __init__(self, config: Config, folder: RunFolder, progress: Progress, resume_from: Path | None) -> None:
        self.config, self.folder, self.progress, self.resume_from = config, folder, progress, resume_from
        # A checkpoint carries its tokenizer, whose file may be gone by the time of an export.
        self.tokenizer = None if config.data.tokenizer == "bytes" else load_tokenizer(config.data.tokenizer)
        self.origin = carried_origin(config, resume_from)
        self.saver = BackgroundSaver()

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """No save outlives it. After an error the one under way is finished, as the last good one; Ctrl-C drops it."""
        try:
            try:
                yield
            except Exception:
                try:
                    self.saver.wait()
                except Exception as error:
                    log.warning(f"The save that was under way failed too: {error}")
                raise
            self.saver.wait()
        finally:
            self.saver.abandon()

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        if self.resume_from is None:
            return
        restore_state(self.resume_from, module.decoder, trainer.optimizers[0], module.device, self._left_out(module))
        states = on_first_rank(lambda: read_callback_states(cast(Path, self.resume_from)))
        for callback in callbacks_of(trainer):
            if callback.state_key in states:
                typed = {"patience": callback.patience} if isinstance(callback, EarlyStopping) else {}
                callback.load_state_dict(states[callback.state_key] | typed)

    def on_step_end(self, trainer: Trainer, module: Any) -> None:
        schedule, step = self.config.trainer, trainer.global_step
        if schedule.checkpoint == "none":
            return
        is_last = bool(module.stop) or step == schedule.max_steps
        if step == self.progress.step + 1 and not is_last:
            # Also so that a state that cannot be saved is refused now, and not hours from now.
            state = self._state(trainer, module)
            for callback in callbacks_of(trainer):
                require(is_plain(callback.state_dict()), f"The callback {callback.state_key} {NOT_PLAIN}")
            if module.device.type != "cpu" or schedule.checkpoint_every or schedule.keep_best:
                self.saver.staging.reserve(state)
        if is_last or schedule.is_due(step, schedule.checkpoint_every) or self._is_best(module):
            self.save(trainer, module, is_last)

    def _is_best(self, module: Any) -> bool:
        if not (self.config.trainer.keep_best and "val/loss" in module.metrics):
            return False
        self.saver.wait()
        best = on_first_rank(self.folder.best)
        return best is None or module.metrics["val/loss"] < best[0]

    def _state(self, trainer: Trainer, module: Any) -> dict[str, Tensor]:
        without = self._left_out(module)
        if self.config.trainer.checkpoint == "weights":
            return weights_state(module.decoder, without)
        return training_state(module.decoder, trainer.optimizers[0], without) | random_state(module.device)

    def _left_out(self, module: Any) -> set[str]:
        return set() if self.progress.base is None else base_names(module.decoder, self.config.lora)

    def save(self, trainer: Trainer, module: Any, is_last: bool) -> None:
        self.saver.wait()
        module.guard.check()
        schedule, step = self.config.trainer, trainer.global_step
        progress = replace(
            self.progress,
            step=step,
            schedule=module.learning_rate.state(step),
            data=cast(Any, trainer).datamodule.state_dict(),
            weights_only=schedule.checkpoint == "weights",
            stopped_by=module.stop.word,
        )
        states = {each.state_key: state for each in callbacks_of(trainer) if (state := each.state_dict())}
        for key in [key for key, state in states.items() if not is_plain(state)]:
            log.warning(f"Saving without the state of the callback {key}, which {NOT_PLAIN}")
            del states[key]
        torch.save(states, callbacks := io.BytesIO())

        def add_files(folder: Path) -> None:
            self.folder.flush()
            (folder / CALLBACKS).write_bytes(callbacks.getvalue())
            self.origin.save(folder)
            if self.tokenizer is not None:
                self.tokenizer.save(folder, pretrained=self.config.init_from is not None)

        def prune() -> None:
            if schedule.keep_checkpoints is not None:
                self.folder.prune(schedule.keep_checkpoints, schedule.keep_best)

        path = checkpoint_path(self.folder.path, step)
        self.saver.start(path, self._state(trainer, module), progress, add_files, prune, wait=is_last)
