"""What happens between steps: reporting and checkpoints."""

import functools
import logging
import signal
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from tqdm import tqdm

from moe.config.schema import Config
from moe.data.tokenizer import load_tokenizer
from moe.parallel.collectives import on_first_rank, sum_over_ranks
from moe.training.checkpoint import (
    Progress,
    load_checkpoint,
    random_state,
    restore_random_state,
    save_checkpoint,
    training_state,
)
from moe.training.paths import checkpoint_path
from moe.training.run_folder import RunFolder

log = logging.getLogger(__name__)


class Reporter(Callback):
    """Hands the rows of logged steps to `record`, and shows progress. For the first rank."""

    def __init__(self, config: Config, record: Callable[[dict[str, Any]], None]) -> None:
        self.config, self.record = config, record
        self.steps, self.seconds = 0, 0.0  # since the last row

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        total = self.config.trainer.max_steps
        self.bar = tqdm(total=total, initial=module.step, unit="step", file=sys.stdout, disable=None, leave=False)

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        schedule, data = self.config.trainer, self.config.data
        self.steps, self.seconds = self.steps + 1, self.seconds + module.step_seconds
        speed = self.steps * data.global_batch * data.seq_len / self.seconds
        row = {"step": module.step, **module.metrics, "perf/tokens_per_s": speed}
        status = f"loss {row['train/loss']:.4f}, aux {row['train/aux_loss']:.3f}, {speed:,.0f} tokens/s"
        self.bar.set_postfix_str(status, refresh=False)
        self.bar.update()

        validated = "val/loss" in row
        if validated or schedule.is_due(module.step, schedule.log_every):
            self.record(row)
            self.steps, self.seconds = 0, 0.0
            if validated or self.bar.disable:  # without a terminal, lines take the bar's place
                validation = f", val loss {row['val/loss']:.4f}" if validated else ""
                log.info(f"step {module.step}/{schedule.max_steps}: {status}{validation}")

    def on_train_end(self, *_: Any) -> None:
        self.bar.close()


class Checkpointer(Callback):
    """Restores at the start, saves when due, and on SIGTERM saves and stops."""

    def __init__(self, config: Config, folder: RunFolder, progress: Progress, resume_from: Path | None) -> None:
        self.schedule, self.folder, self.progress, self.resume_from = config.trainer, folder, progress, resume_from
        self.terminated = False
        # A checkpoint carries its tokenizer, whose file may be gone by the time of an export.
        tokenizer = config.data.tokenizer
        save = functools.partial(load_tokenizer(tokenizer).save, pretrained=config.init_from is not None)
        self.add_files = None if tokenizer == "bytes" else save

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        # In place of Lightning's handler, which exits without saving. Lightning puts the original back at the end.
        signal.signal(signal.SIGTERM, self._on_sigterm)
        if self.resume_from is not None:
            load_checkpoint(self.resume_from, training_state(module.decoder, trainer.optimizers[0]))
            restore_random_state(self.resume_from, module.device)

    def _on_sigterm(self, *_: Any) -> None:
        self.terminated = True

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        # The signal reaches ranks at different moments, or only one of them; all must stop at the same step.
        stop = bool(sum_over_ranks(torch.tensor(int(self.terminated), device=module.device)))
        if stop or self.schedule.is_due(module.step, self.schedule.checkpoint_every):
            state = training_state(module.decoder, trainer.optimizers[0]) | random_state(module.device)
            save_checkpoint(
                checkpoint_path(self.folder.path, module.step),
                state,
                replace(self.progress, step=module.step),
                self.add_files,
            )
            if (keep := self.schedule.keep_checkpoints) is not None:
                on_first_rank(lambda: self.folder.prune(keep))
        trainer.should_stop = stop
