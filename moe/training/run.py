"""One training run from its checks to its summary, as every rank runs it."""

import contextlib
import logging
import shlex
import sys
import time
import uuid
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from lightning import Callback

from moe import __version__
from moe.config.schema import Config
from moe.errors import require
from moe.model.weights import WeightSource
from moe.parallel.collectives import gather_from_ranks, on_every_rank, on_first_rank, rank
from moe.runs.checkpoint import Progress
from moe.runs.folder import RunFolder
from moe.runs.resume import ResumePoint, announce, check_pruning, check_resumable, find_resume_point
from moe.runs.stored_model import open_model
from moe.training.callbacks.checkpointer import Checkpointer
from moe.training.callbacks.collapse import CollapseWatch
from moe.training.callbacks.loggers import RowLogger, check_loggers, destinations_opened
from moe.training.callbacks.profiler import StepProfiler
from moe.training.callbacks.reporter import Reporter
from moe.training.callbacks.stopper import Stop, Stopper
from moe.training.callbacks.user import build_callbacks
from moe.training.callbacks.wandb_run import RunIdentity
from moe.training.data import open_data
from moe.training.launch.ranks import TERMINATED
from moe.training.module import LanguageModel
from moe.training.optim.learning_rate import LearningRate
from moe.training.resolve import resolve
from moe.training.strategy import build_trainer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """What Hydra knows of a run besides its config."""

    folder: Path
    overrides: list[str]
    sweep: str | None = None

    @property
    def name(self) -> str:
        telling = [each for each in self.overrides if not each.startswith(("resume=", "logger=", "logger."))]
        return " ".join(telling) or "default"


def train(job: Job, config: Config, check: Callable[[Config], None] = lambda config: None) -> float | None:
    """The last validation loss, on the first rank. After a SIGTERM it saves, and exits instead.

    `check` may refuse the config once every `auto` is resolved.
    """
    started = time.perf_counter()
    config = resolve(config)
    check_loggers(config)
    user_callbacks = build_callbacks(config.callbacks)
    on_every_rank(lambda: check(config))
    folder = RunFolder(on_first_rank(job.folder.resolve))  # under torchrun, each rank's Hydra has made up its own
    point = _checked_resume_point(job, config, folder)
    data = open_data(config, point)
    learning_rate = LearningRate.of(config)
    if point is not None:
        announce(point, config)
        learning_rate = learning_rate.continuing(point.progress)
    module = LanguageModel(config, data.vocab_size, _first_weights(config) if point is None else None, learning_rate)
    identity = RunIdentity(on_first_rank(lambda: _wandb_id(job, config, point)), job.name, job.sweep)
    progress = Progress(point.progress.step if point else 0, asdict(config), data.fingerprint, identity.id)

    with contextlib.ExitStack() as stack:
        stack.callback(folder.close)
        about = {"version": __version__, "name": job.name, "overrides": job.overrides, "sweep": job.sweep}
        on_first_rank(lambda: folder.open(about | {"config": progress.config}, point))
        total, active = module.decoder.parameter_counts()
        log.info(f"Model: {total:,} parameters, {active:,} active; {config.layout}.\nFolder: {folder.path}")

        logger, stopper = RowLogger(folder), Stopper(config.trainer.max_seconds)
        callbacks: list[Callback] = [Checkpointer(config, folder, progress, point.path if point else None)]
        callbacks += [*user_callbacks, stopper]
        if rank() == 0:
            stack.enter_context(destinations_opened(logger, config, identity))
            # The reporter is first, so that a checkpoint's step is never left unlogged.
            callbacks = [Reporter(logger), CollapseWatch(config, folder.history), *callbacks]
            callbacks += [StepProfiler(config.debug, folder.path)] if config.debug.profile_steps else []
        trainer = build_trainer(config, callbacks, logger, progress.step)
        if progress.step < config.trainer.max_steps:
            trainer.fit(module, datamodule=data)

        step = max(trainer.global_step, progress.step)
        stop = Stop.NO if step == config.trainer.max_steps else module.stop or Stop.CALLBACK
        facts = {"params_total": total, "params_active": active, "backend": config.backend.name}
        on_first_rank(lambda: folder.write_summary(facts | _outcome(config, folder, stop)))
    _say_farewell(job, config, folder, step, stop, time.perf_counter() - started)
    # Together, and only now that the logger is closed: a launcher ends the other ranks as soon as one exits.
    if any(gather_from_ranks(stopper.terminated)):
        sys.exit(TERMINATED)
    return folder.last_row.get("val/loss")


def _checked_resume_point(job: Job, config: Config, folder: RunFolder) -> ResumePoint | None:
    if config.resume is None:
        return None
    point = find_resume_point(config.resume)
    check_resumable(point, config)
    if point.run_folder == folder.path:
        check_pruning(point, config, job.overrides)
    else:
        require(
            point.progress.step < config.trainer.max_steps,
            f"trainer.max_steps={config.trainer.max_steps} leaves nothing to train after {point.path}. Raise it.",
        )
    return point


def _first_weights(config: Config) -> WeightSource | None:
    if config.init_from is None:
        return None
    weights = open_model(config.init_from)
    on_every_rank(weights.check)
    log.info(f"Starting from the weights of {config.init_from}.")
    return weights


def _wandb_id(job: Job, config: Config, point: ResumePoint | None) -> str:
    """A resumed run goes on in its wandb run. A branch, or a job of a sweep, gets its own."""
    if point is not None and job.sweep is None and point.is_continued_by(config):
        return point.progress.wandb_id
    return uuid.uuid4().hex[:12]


def _outcome(config: Config, folder: RunFolder, stop: Stop) -> dict[str, Any]:
    outcome = {"finished": stop != Stop.SIGTERM, "stopped_by": stop.name.lower() if stop else None}
    if config.trainer.keep_best and (best := folder.best()):
        return outcome | {"best_val_loss": best[0], "best_checkpoint": str(best[1].relative_to(folder.path))}
    return outcome


def _say_farewell(job: Job, config: Config, folder: RunFolder, step: int, stop: Stop, seconds: float) -> None:
    if stop == Stop.SIGTERM:
        # Added to a sweep, resume= would start all its jobs from this one's checkpoint.
        alone = ["moe", "train", *(each for each in job.overrides if not each.startswith("resume=")), "hydra.mode=RUN"]
        how = "add" if job.sweep is None else f"run this job alone: {shlex.join(alone)}"
        log.info(f"Stopped by SIGTERM and saved after step {step}. To continue, {how} resume={folder.path}")
        return
    if stop:
        why = "a callback" if stop == Stop.CALLBACK else f"trainer.max_time={config.trainer.max_time}"
        log.info(f"Stopped by {why} {f'and saved after step {step}' if step else 'before the first step'}.")
    if config.trainer.keep_best and (best := folder.best()):
        log.info(f"Best checkpoint, at a val loss of {best[0]:.4f}: {best[1]}")
    shown = {
        "train/loss": "loss",
        "val/loss": "val loss",
        "train/aux_loss": "aux",
        "moe/max_violation": "max violation",
    }
    figures = ", ".join(f"{label} {folder.last_row[key]:.4f}" for key, label in shown.items() if key in folder.last_row)
    log.info(f"Finished {step} steps in {seconds:.0f} s: {figures}.\nMetrics and checkpoints: {folder.path}")
