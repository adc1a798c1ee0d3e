"""How a run ended, for its summary and for the terminal."""

import logging
from typing import Any

from moe.config.schema import Config
from moe.runs.folder import RunFolder
from moe.runs.paths import checkpoint_path
from moe.training.callbacks.stopper import Stop
from moe.training.job import Job

log = logging.getLogger(__name__)

_SHOWN = {"train/loss": "loss", "val/loss": "val loss", "train/aux_loss": "aux", "moe/max_violation": "max violation"}


def outcome(config: Config, folder: RunFolder, stop: Stop) -> dict[str, Any]:
    facts = {"finished": stop != Stop.SIGTERM, "stopped_by": stop.word}
    if config.trainer.keep_best and (best := folder.best()):
        return facts | {"best_val_loss": best[0], "best_checkpoint": str(best[1].relative_to(folder.path))}
    return facts


def say_farewell(job: Job, config: Config, folder: RunFolder, step: int, stop: Stop, seconds: float) -> None:
    if stop:
        reasons = {Stop.SIGTERM: "SIGTERM", Stop.CALLBACK: "a callback"}
        saved = "and saved " if checkpoint_path(folder.path, step).exists() else ""
        when = f"{saved}after step {step}" if step else "before the first step"
        log.info(f"Stopped by {reasons.get(stop, f'trainer.max_time={config.trainer.max_time}')} {when}.")
    if stop == Stop.MAX_TIME:
        log.info("That limit counts the time before a resume too, so raise it to go on.")
    if stop == Stop.SIGTERM:
        log.info(job.way_on(config))
        return
    if config.trainer.keep_best and (best := folder.best()):
        log.info(f"Best checkpoint, at a val loss of {best[0]:.4f}: {best[1]}")
    figures = ", ".join(
        f"{label} {folder.last_row[key]:.4f}" for key, label in _SHOWN.items() if key in folder.last_row
    )
    log.info(f"Finished {step} steps in {seconds:.0f} s: {figures}.\nMetrics and checkpoints: {folder.path}")
