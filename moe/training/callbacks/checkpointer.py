"""What happens between steps: reporting and checkpoints."""

import functools
import logging
import signal
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from tqdm import tqdm

from moe.config.schema import Config
from moe.data.tokenizer import load_tokenizer
from moe.model.flops import peak_tokens_per_second
from moe.parallel.collectives import on_first_rank, sum_over_ranks, world_size
from moe.runs.checkpoint import (
    Progress,
    load_checkpoint,
    random_state,
    restore_random_state,
    save_checkpoint,
    training_state,
)
from moe.runs.folder import RunFolder
from moe.runs.paths import checkpoint_path
from moe.training.callbacks.health import CollapseWatch
from moe.training.callbacks.loggers import Record

log = logging.getLogger(__name__)


class Reporter(Callback):
    """Hands the rows of logged steps to `record`, and shows progress. For the first rank."""

    def __init__(self, config: Config, record: Record, history: Sequence[dict[str, Any]]) -> None:
        self.config, self.record, self.collapse = config, record, CollapseWatch(config)
        for row in history:  # so that a resume does not start the wait for a collapse anew
            self.collapse.observe(row["step"], row)

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        config = self.config
        self.last_row = (module.step, module.seconds)
        self.peak_speed = peak_tokens_per_second(config, module.decoder, module.device)
        self.bar = tqdm(
            total=config.trainer.max_steps, initial=module.step, unit="step", file=sys.stdout, disable=None, leave=False
        )

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        schedule, validated = self.config.trainer, "val/loss" in module.metrics
        self.bar.update()
        if not validated and not schedule.is_due(module.step, schedule.log_every):
            return
        row = {"step": module.step, **module.metrics, **self._speed(module)}
        self.record(row, module.load)
        self.collapse.observe(module.step, row)
        status = (
            f"loss {row['train/loss']:.4f}, aux {row['train/aux_loss']:.3f}, {row['perf/tokens_per_s']:,.0f} tokens/s"
        )
        self.bar.set_postfix_str(status, refresh=False)
        if validated or self.bar.disable:  # without a terminal, lines take the bar's place
            validation = f", val loss {row['val/loss']:.4f}" if validated else ""
            log.info(f"step {module.step}/{schedule.max_steps}: {status}{validation}")

    def _speed(self, module: Any) -> dict[str, float]:
        """Since the last row."""
        (step, seconds), self.last_row = self.last_row, (module.step, module.seconds)
        data = self.config.data
        speed = (module.step - step) * data.global_batch * data.seq_len / (module.seconds - seconds)
        return {"perf/tokens_per_s": speed} | ({"perf/mfu": speed / self.peak_speed} if self.peak_speed else {})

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
        stop = self.terminated
        if world_size() > 1:  # the signal reaches ranks at different moments, or only one; all must stop at one step
            stop = bool(sum_over_ranks(torch.tensor(int(stop), device=module.device)))
        if stop or self.schedule.is_due(module.step, self.schedule.checkpoint_every):
            module.guard.check()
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
