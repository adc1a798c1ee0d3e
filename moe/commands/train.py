"""`moe train [overrides]`"""

import contextlib
import functools
import logging
import shlex
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from moe.commands.composition.resuming import with_inherited_overrides
from moe.commands.hydra_app import run_hydra, to_config
from moe.commands.submitit import saving_before_requeue
from moe.config.stored import dotted_keys
from moe.errors import UserError, describe_error, escaped, require
from moe.runs.paths import checkpoints_in
from moe.runs.stored_config import AUTOMATIC
from moe.training.job import Job

log = logging.getLogger(__name__)


def main(arguments: Sequence[str]) -> None:
    failed: list[str] = []
    sweeps: list[str] = []

    def task(composed: DictConfig) -> float | None:
        hydra = HydraConfig.get()
        job = Job(Path(hydra.runtime.output_dir), list(hydra.overrides.task))
        if hydra.mode != RunMode.MULTIRUN:
            try:
                return _train(composed, job, isolate=False)
            finally:
                with contextlib.suppress(OSError):  # Hydra made it, and it is removed only if nothing was written
                    job.folder.rmdir()
        require(
            not any(each.startswith("hydra.run.dir=") for each in hydra.overrides.hydra),
            "hydra.run.dir names the folder of a lone run, and this is a sweep. Use hydra.sweep.dir.",
        )
        sweeps.append(hydra.sweep.dir)
        title = escaped(f"Job {hydra.job.num} ({' '.join(job.overrides)})")
        submitted = "submitit" in hydra.launcher["_target_"]
        try:
            with saving_before_requeue() if submitted else contextlib.nullcontext():
                log.info(f"\n{title}")
                return _train(composed, replace(job, sweep=Path(hydra.sweep.dir).resolve()), isolate=not submitted)
        except Exception as error:
            print(f"{title} failed: {describe_error(error)}", file=sys.stderr, flush=True)
            failed.append(title)
            raise  # Hydra runs the other jobs first; an optimising sweeper must learn that this one has no loss

    try:
        run_hydra(task, arguments)
    except Exception:
        if not failed:
            raise
    if sweeps:
        log.info(f"\nTo compare the runs: moe report {shlex.quote(sweeps[0])}")
    if failed:
        raise UserError("\n  ".join([f"{len(failed)} job(s) failed, as told above:", *failed]))


def _train(composed: DictConfig, job: Job, isolate: bool) -> float | None:
    """The final validation loss, which is what an optimising sweeper minimises."""
    with job.failure_recorded():
        own = job.folder if job.sweep or composed.get("resume") == "auto" else None
        config = to_config(composed, job.overrides, own)
        asked = {key: value for key, value in dotted_keys(asdict(config)).items() if key in AUTOMATIC}
        job = replace(job, overrides=with_inherited_overrides(config.resume, job.overrides, own), asked=asked)
        if (summary := job.finished_summary(config)) is not None:
            unsaved = "" if checkpoints_in(job.folder) else ", and holds no checkpoint"
            log.info(f"{job.folder} is finished, after step {summary.get('step')}{unsaved}. There is nothing to do.")
            return summary.get("val/loss")

        # Imported late, so that `--help` and config errors do not wait for torch and Lightning.
        from moe.plan.fitting import check_stages, fitted
        from moe.training.launch.ranks import launch
        from moe.training.run import train

        check_stages(config)
        with job.stop_explained(config):
            return launch(functools.partial(train, job, fit=fitted), config, isolate=isolate)
