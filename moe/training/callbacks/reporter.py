"""Writing each logged step's row, and showing progress. For the first rank."""

import logging
import sys
from typing import Any

from lightning import Trainer
from tqdm import tqdm

from moe.training.callbacks.loggers import RowLogger
from moe.training.internals import StepCallback

log = logging.getLogger(__name__)


class Reporter(StepCallback):
    def __init__(self, logger: RowLogger) -> None:
        self.logger = logger

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.bar = tqdm(
            total=trainer.max_steps,
            initial=trainer.global_step,
            unit="step",
            file=sys.stdout,
            disable=None,
            leave=False,
        )

    def on_step_end(self, trainer: Trainer, module: Any) -> None:
        self.bar.update()
        if not (row := module.metrics):
            return
        self.logger.write_row(trainer.global_step, row, module.load)
        aux = f", aux {row['train/aux_loss']:.3f}" if "train/aux_loss" in row else ""
        status = f"loss {row['train/loss']:.4f}{aux}, {row['perf/tokens_per_s']:,.0f} tokens/s"
        self.bar.set_postfix_str(status, refresh=False)
        validation = f", val loss {row['val/loss']:.4f}" if "val/loss" in row else ""
        if validation or self.bar.disable:  # without a terminal, lines take the bar's place
            log.info(f"step {trainer.global_step}/{trainer.max_steps}: {status}{validation}")

    def on_train_end(self, *_: Any) -> None:
        self.bar.close()
