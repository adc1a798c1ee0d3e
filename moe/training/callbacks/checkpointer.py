"""Restoring a run at its start, and saving it."""

from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from lightning import Trainer

from moe.config.schema import Config
from moe.data.tokenizer import load_tokenizer
from moe.parallel.collectives import on_first_rank
from moe.runs.checkpoint import (
    CALLBACKS,
    Progress,
    random_state,
    read_callback_states,
    restore_random_state,
    save_checkpoint,
)
from moe.runs.folder import RunFolder
from moe.runs.paths import checkpoint_path
from moe.runs.state import restore_training_state, training_state
from moe.training.internals import StepCallback, callbacks_of


class Checkpointer(StepCallback):
    """Saves when due, when the run stops, and with `trainer.keep_best` at a new lowest validation loss.

    It comes before the user's callbacks, so that those start with the restored weights and their own state.
    """

    def __init__(self, config: Config, folder: RunFolder, progress: Progress, resume_from: Path | None) -> None:
        self.config, self.folder, self.progress, self.resume_from = config, folder, progress, resume_from
        # A checkpoint carries its tokenizer, whose file may be gone by the time of an export.
        self.tokenizer = None if config.data.tokenizer == "bytes" else load_tokenizer(config.data.tokenizer)

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        if self.resume_from is None:
            return
        restore_training_state(self.resume_from, module.decoder, trainer.optimizers[0])
        restore_random_state(self.resume_from, module.device)
        states = read_callback_states(self.resume_from)
        for callback in callbacks_of(trainer):
            if callback.state_key in states:
                callback.load_state_dict(states[callback.state_key])

    def on_step_end(self, trainer: Trainer, module: Any) -> None:
        schedule, step = self.config.trainer, trainer.global_step
        if step == self.progress.step + 1:  # a state that cannot be saved is refused now, and not hours from now
            training_state(module.decoder, trainer.optimizers[0])
        if module.stop or schedule.is_due(step, schedule.checkpoint_every) or self._is_best(module):
            self._save(trainer, module)
            if (keep := schedule.keep_checkpoints) is not None:
                on_first_rank(lambda: self.folder.prune(keep, schedule.keep_best))

    def _is_best(self, module: Any) -> bool:
        if not (self.config.trainer.keep_best and "val/loss" in module.metrics):
            return False
        best = on_first_rank(self.folder.best)
        return best is None or module.metrics["val/loss"] < best[0]

    def _save(self, trainer: Trainer, module: Any) -> None:
        module.guard.check()
        step, data = trainer.global_step, cast(Any, trainer).datamodule
        states = {each.state_key: state for each in callbacks_of(trainer) if (state := each.state_dict())}

        def add_files(folder: Path) -> None:
            torch.save(states, folder / CALLBACKS)
            if self.tokenizer is not None:
                self.tokenizer.save(folder, pretrained=self.config.init_from is not None)

        save_checkpoint(
            checkpoint_path(self.folder.path, step),
            training_state(module.decoder, trainer.optimizers[0]) | random_state(module.device),
            replace(self.progress, step=step, schedule=module.learning_rate.state(step), data=data.state_dict()),
            add_files,
        )
