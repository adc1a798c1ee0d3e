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

from moe.config.schema import Config
from moe.data.corpus import Corpus, load_corpus
from moe.data.stream import TokenStream
from moe.errors import require
from moe.parallel.collectives import gather_from_ranks, on_every_rank, on_first_rank, rank
from moe.runs.checkpoint import Progress
from moe.runs.folder import RunFolder
from moe.runs.resume import ResumePoint, check_pruning, check_resumable, find_resume_point
from moe.runs.stored_model import open_model
from moe.training.callbacks.checkpointer import Checkpointer, Reporter
from moe.training.callbacks.health import ExpertLoad
from moe.training.callbacks.loggers import RunIdentity, check_logger, open_logger
from moe.training.launch.ranks import TERMINATED
from moe.training.module import LanguageModel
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
    check_logger(config.logger.name)
    on_every_rank(lambda: check(config))
    corpus = _load_checked_corpus(config)
    point = None if config.resume is None else find_resume_point(config.resume)
    if point is not None:
        check_resumable(point, config, corpus.fingerprint)
    weights = None if config.init_from is None or point is not None else open_model(config.init_from)
    if weights is not None:
        on_every_rank(weights.check)
        log.info(f"Starting from the weights of {config.init_from}.")

    folder = RunFolder(on_first_rank(job.folder.resolve))  # under torchrun, each rank's Hydra has made up its own
    if point is not None and point.run_folder == folder.path:
        check_pruning(point, config, job.overrides)
    elif point is not None:
        require(
            point.progress.step < config.trainer.max_steps,
            f"trainer.max_steps={config.trainer.max_steps} leaves nothing to train after {point.path}. Raise it.",
        )
    identity = RunIdentity(on_first_rank(lambda: _wandb_id(job, config, point)), job.name, job.sweep)
    progress = Progress(point.progress.step if point else 0, asdict(config), corpus.fingerprint, identity.id)
    with contextlib.ExitStack() as stack:
        stack.callback(folder.close)
        description = {"name": job.name, "overrides": job.overrides, "sweep": job.sweep, "config": progress.config}
        on_first_rank(lambda: folder.open(description, point))
        module = LanguageModel(config, TokenStream(corpus, config, rank(), progress.step), weights)
        total, active = module.decoder.parameter_counts()
        log.info(f"Model: {total:,} parameters, {active:,} active; {config.layout}.\nFolder: {folder.path}")

        checkpointer = Checkpointer(config, folder, progress, point.path if point else None)
        callbacks: list[Callback] = [checkpointer]
        if rank() == 0:
            to_logger = stack.enter_context(open_logger(config, folder, identity))

            def record(row: dict[str, Any], load: ExpertLoad | None) -> None:
                folder.append(row, load)
                to_logger(row, load)

            # First, so that a checkpoint's step is never left unlogged.
            callbacks.insert(0, Reporter(config, record, folder.history))
        if len(module.stream):
            build_trainer(config, callbacks).fit(module)

        finished = module.step == config.trainer.max_steps
        facts = {"params_total": total, "params_active": active, "backend": config.backend.name, "finished": finished}
        on_first_rank(lambda: folder.write_summary(facts))
    _say_farewell(job, folder, module.step, finished, time.perf_counter() - started)
    # Together, and only now that the logger is closed: a launcher ends the other ranks as soon as one exits.
    if any(gather_from_ranks(checkpointer.terminated)):
        sys.exit(TERMINATED)
    return folder.last_row.get("val/loss")


def _load_checked_corpus(config: Config) -> Corpus:
    loaded: list[Corpus] = []
    on_every_rank(lambda: loaded.append(load_corpus(config.data)))
    corpus = loaded[0]
    require(
        len(set(gather_from_ranks(corpus.fingerprint))) == 1,
        f"data.path={config.data.path} is not the same text on every node. Put one copy on a shared disk.",
    )
    require(
        (config.model.vocab_size or corpus.vocab_size) >= corpus.vocab_size,
        f"model.vocab_size={config.model.vocab_size} is below the tokenizer's {corpus.vocab_size}. Raise it.",
    )
    source = config.data.path or "Python's standard library, since data.path is not set"
    log.info(f"Data: {len(corpus.train):,} tokens to train on, from {source}.")
    return corpus


def _wandb_id(job: Job, config: Config, point: ResumePoint | None) -> str:
    """A resumed run goes on in its wandb run. A branch, or a job of a sweep, gets its own."""
    if point is not None and job.sweep is None and point.is_continued_by(config):
        return point.progress.wandb_id
    return uuid.uuid4().hex[:12]


def _say_farewell(job: Job, folder: RunFolder, step: int, finished: bool, seconds: float) -> None:
    if not finished:
        # Added to a sweep, resume= would start all its jobs from this one's checkpoint.
        alone = ["moe", "train", *(each for each in job.overrides if not each.startswith("resume=")), "hydra.mode=RUN"]
        how = "add" if job.sweep is None else f"run this job alone: {shlex.join(alone)}"
        log.info(f"Stopped by SIGTERM and saved after step {step}. To continue, {how} resume={folder.path}")
        return
    shown = {
        "train/loss": "loss",
        "val/loss": "val loss",
        "train/aux_loss": "aux",
        "moe/max_violation": "max violation",
    }
    figures = ", ".join(f"{label} {folder.last_row[key]:.4f}" for key, label in shown.items() if key in folder.last_row)
    log.info(f"Finished {step} steps in {seconds:.0f} s: {figures}.\nMetrics and checkpoints: {folder.path}")
