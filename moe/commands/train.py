"""`moe train [overrides]`"""

import contextlib
import functools
import logging
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from moe.commands.hydra_app import run_hydra, to_config
from moe.errors import UserError, describe_error, require
from moe.runs.folder import failure_recorded

log = logging.getLogger(__name__)


def main(arguments: Sequence[str]) -> None:
    failed: list[str] = []
    sweeps: list[str] = []

    def job(composed: DictConfig) -> float | None:
        hydra = HydraConfig.get()
        folder, overrides = Path(hydra.runtime.output_dir), list(hydra.overrides.task)
        if hydra.mode != RunMode.MULTIRUN:
            try:
                return _train(composed, folder, overrides, None)
            finally:
                with contextlib.suppress(OSError):  # Hydra made it, and it is removed only if nothing was written
                    folder.rmdir()
        require(
            not any(each.startswith("hydra.run.dir=") for each in hydra.overrides.hydra),
            "hydra.run.dir names the folder of a lone run, and this is a sweep. Use hydra.sweep.dir.",
        )
        sweeps.append(hydra.sweep.dir)
        title = f"Job {hydra.job.num} ({' '.join(overrides)})"
        log.info(f"\n{title}")
        try:
            return _train(composed, folder, overrides, "/".join(Path(hydra.sweep.dir).resolve().parts[-2:]))
        except Exception as error:
            print(f"{title} failed: {describe_error(error)}", file=sys.stderr, flush=True)
            failed.append(title)
            raise  # Hydra runs the other jobs first; an optimising sweeper must learn that this one has no loss

    try:
        run_hydra(job, arguments)
    except Exception:
        if not failed:
            raise
    if sweeps:
        log.info(f"\nTo compare the runs: moe report {shlex.quote(sweeps[0])}")
    if failed:
        raise UserError("\n  ".join([f"{len(failed)} job(s) failed, as told above:", *failed]))


def _train(composed: DictConfig, folder: Path, overrides: list[str], sweep: str | None) -> float | None:
    """The final validation loss, which is what an optimising sweeper minimises."""
    with failure_recorded(folder, in_sweep=sweep is not None):
        config = to_config(composed, overrides)
        # Imported late, so that `--help` and config errors do not wait for torch and Lightning.
        from moe.plan.plan import require_fits
        from moe.training.launch.ranks import launch
        from moe.training.run import Job, train

        work = functools.partial(train, Job(folder, overrides, sweep), check=require_fits)
        return launch(work, config, isolate=sweep is not None)
