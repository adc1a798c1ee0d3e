"""`moe train [overrides]`"""

import contextlib
import functools
import logging
import shlex
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from moe.commands.hydra_app import run_hydra, to_config
from moe.config.errors import RankFailed, UserError
from moe.training.paths import checkpoints_in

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
        sweeps.append(hydra.sweep.dir)
        title = f"Job {hydra.job.num} ({' '.join(overrides)})"
        log.info(f"\n{title}")
        holds_another_run = bool(checkpoints_in(folder))
        try:
            return _train(composed, folder, overrides, "/".join(Path(hydra.sweep.dir).resolve().parts[-2:]))
        except Exception as error:
            report = str(error) if isinstance(error, UserError | RankFailed | OSError) else traceback.format_exc()
            print(f"{title} failed: {report}", file=sys.stderr, flush=True)
            with contextlib.suppress(OSError):
                if not holds_another_run:
                    (folder / "error.txt").write_text(report + "\n", encoding="utf-8")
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
    config = to_config(composed, overrides)
    # Imported late, so that `--help` and config errors do not wait for torch and Lightning.
    from moe.training.launch import launch
    from moe.training.run import Job, train

    return launch(functools.partial(train, Job(folder, overrides, sweep)), config, isolate=sweep is not None)
