"""One training run from its checks to its summary, as every rank runs it."""

import contextlib
import gc
import logging
import sys
import time
import uuid
from collections.abc import Callable
from dataclasses import asdict, replace

from lightning import Callback

from moe import __version__
from moe.config.schema import Config
from moe.errors import require
from moe.parallel.collectives import gather_from_ranks, on_first_rank, rank, world_size
from moe.runs.checkpoint import verify_checkpoint
from moe.runs.description import Description, read_description
from moe.runs.folder import STACKS, RunFolder
from moe.runs.manifest import DamagedCheckpoint, Progress
from moe.runs.paths import checkpoints_in
from moe.runs.resume import ResumePoint, announce, check_pruning, check_resumable, find_resume_point
from moe.runs.stored_model import first_weights
from moe.training.callbacks.checkpointer import Checkpointer
from moe.training.callbacks.collapse import CollapseWatch
from moe.training.callbacks.loggers import RowLogger, check_loggers, destinations_opened
from moe.training.callbacks.profiler import StepProfiler
from moe.training.callbacks.reporter import Reporter
from moe.training.callbacks.stopper import Stop, Stopper
from moe.training.callbacks.user import build_callbacks
from moe.training.callbacks.wandb_run import RunIdentity
from moe.training.callbacks.watchdog import Watchdog
from moe.training.data import open_data
from moe.training.ending import outcome, say_farewell
from moe.training.job import Job
from moe.training.launch.ranks import TERMINATED
from moe.training.launch.shared_folder import require_shared
from moe.training.module import LanguageModel
from moe.training.optim.learning_rate import LearningRate
from moe.training.resolve import resolve, unplanned
from moe.training.strategy import build_trainer

log = logging.getLogger(__name__)


def train(job: Job, config: Config, fit: Callable[[Config], Config] = unplanned) -> float | None:
    """The last validation loss, on the first rank. After a SIGTERM it saves, and exits instead."""
    config = resolve(config, fit)
    check_loggers(config)
    # Under torchrun, each rank's Hydra has made up its own folder.
    job = replace(job, folder=on_first_rank(job.folder.resolve))
    require_shared(job.folder)
    if (resume := _what_to_resume(job, config)) is None:
        return _train_from(None, job, config)
    # A checkpoint is checked as it is loaded, and so read once. Only after damage is a whole one looked for first.
    with contextlib.suppress(DamagedCheckpoint):
        return _train_from(find_resume_point(resume), job, config)
    gc.collect()
    return _train_from(find_resume_point(resume, thorough=True), job, config)


def _what_to_resume(job: Job, config: Config) -> str | None:
    if job.is_repeatable(config) and on_first_rank(lambda: checkpoints_in(job.folder)):
        return str(job.folder)
    if config.resume != "auto":
        return config.resume
    log.info(f"resume=auto finds no checkpoint in hydra.run.dir={job.folder}, and starts at step 0.")
    return None


def _train_from(point: ResumePoint | None, job: Job, config: Config) -> float | None:
    started, user_callbacks = time.perf_counter(), build_callbacks(config.callbacks)
    is_over = point is not None and _check_point(point, job, config)
    data = open_data(config, point)
    learning_rate = LearningRate.of(config)
    if point is not None:
        require(
            not is_over or point.run_folder == job.folder,
            f"trainer.max_steps={config.trainer.max_steps} leaves nothing to train after {point.path}. Raise it.",
        )
        require(
            not (config.trainer.keep_best and point.run_folder == job.folder and data.begins_a_stage),
            "trainer.keep_best would compare the new stage's validation losses with those of the data before it. Give "
            "the stage another hydra.run.dir.",
        )
        announce(point, config)
        learning_rate = learning_rate.continuing(point.progress)
    weights, base = first_weights(config, point)
    module = LanguageModel(config, data.vocab_size, weights, learning_rate)
    about = on_first_rank(lambda: _describe(job, config, point, data.fingerprint))
    is_new = point is None or point.progress.wandb_id != about.id
    identity = RunIdentity(str(about.id), str(about.name), about.sweep, is_new, point.history if point else None)
    done, vocab_size = point.progress.step if point else 0, config.model.vocab_size or data.vocab_size
    progress = Progress(done, about.config, data.fingerprint, identity.id, asked=job.asked, vocab_size=vocab_size)
    folder = RunFolder(job.folder)
    checkpointer = Checkpointer(config, folder, replace(progress, base=base), point.path if point else None)

    with contextlib.ExitStack() as stack:
        stack.callback(folder.close)
        on_first_rank(lambda: folder.open(about, point))
        total, active = module.decoder.parameter_counts()
        trained = sum(each.numel() for each in module.decoder.parameters() if each.requires_grad)
        counts = f"{total:,} parameters, {active:,} active" + (f", {trained:,} trained" if trained < total else "")
        log.info(f"Model: {counts}; {config.layout}.\nFolder: {folder.path}")

        logger, stopper = RowLogger(folder), Stopper(config.trainer.max_seconds, lambda: checkpointer.saver.failed)
        callbacks: list[Callback] = [checkpointer, *user_callbacks, stopper]
        if rank() == 0:
            # The reporter is first, so that a checkpoint's step is never left unlogged.
            callbacks = [Reporter(logger), CollapseWatch(config, folder.history), *callbacks]
            callbacks += [StepProfiler(config.debug, folder.path)] if config.debug.profile_steps else []
        on_first_rank(lambda: stack.enter_context(destinations_opened(logger, config, identity)))
        if world_size() > 1:
            callbacks.append(stack.enter_context(Watchdog(config.parallel, folder.path / STACKS)))
        trainer = build_trainer(config, callbacks, logger, done)
        if not is_over:
            with checkpointer.saving():
                trainer.fit(module, datamodule=data)

        step = max(trainer.global_step, done)
        stop = Stop.NO if step == config.trainer.max_steps else module.stop or Stop.CALLBACK
        facts = {"params_total": total, "params_active": active, "backend": config.backend.name}
        on_first_rank(lambda: folder.write_summary(facts | outcome(config, folder, stop)))
    say_farewell(job, config, folder, step, stop, time.perf_counter() - started)
    # Together, and only now that the logger is closed: a launcher ends the other ranks as soon as one exits.
    if any(gather_from_ranks(stopper.terminated)):
        sys.exit(TERMINATED)
    return folder.last_row.get("val/loss")


def _check_point(point: ResumePoint, job: Job, config: Config) -> bool:
    """Whether the run ended there, and lacks at most its summary."""
    is_over = point.progress.step >= config.trainer.max_steps or (
        job.is_repeatable(config) and point.run_folder == job.folder and point.progress.stopped_by == "callback"
    )
    if is_over:
        verify_checkpoint(point.path)  # no loading will
    if not (is_over and job.is_repeatable(config) and point.progress.weights_only):
        check_resumable(point, config)
    if point.run_folder == job.folder:
        check_pruning(point, config, job.overrides)
    return is_over


def _describe(job: Job, config: Config, point: ResumePoint | None, fingerprint: str) -> Description:
    """A run that goes on in its folder keeps its id and its sweep. A branch, or a new job of a sweep, gets its own."""
    in_place = point is not None and point.history == job.folder
    continued = point is not None and (in_place or (job.sweep is None and point.is_continued_by(config)))
    typed = None if config.resume == "auto" else config.resume
    earlier = read_description(job.folder) if in_place else None
    sweep = "/".join(job.sweep.parts[-2:]) if job.sweep else None
    return Description(
        name=job.name,
        overrides=job.overrides,
        sweep=earlier.sweep if earlier and not sweep else sweep,
        config=asdict(replace(config, resume=point and (typed or str(job.folder)))),  # type: ignore[arg-type]
        version=__version__,
        id=point.progress.wandb_id if point and continued else uuid.uuid4().hex[:12],
        asked=job.asked,
        source=earlier.source if earlier else None if in_place else typed,
        data_fingerprint=fingerprint,
    )
