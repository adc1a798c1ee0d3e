"""A run as its command knows it: whether its folder's run is done already, and what to say when it stops."""

import contextlib
import logging
import os
import shlex
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from moe.config.schema import Config
from moe.errors import describe_error, require
from moe.runs.description import Description, read_description, read_run_file
from moe.runs.failure import record_failure
from moe.runs.folder import ELSEWHERE, lock_of
from moe.runs.paths import checkpoints_in, step_of
from moe.runs.stored_config import AUTOMATIC, BOOKKEEPING, differences, is_among, with_keys

log = logging.getLogger(__name__)

_LIMITS = ("trainer.max_steps", "trainer.max_time")
_MACHINE = ("parallel", "backend", "trainer.devices", "trainer.num_nodes", "data.micro_batch", *AUTOMATIC)


@dataclass(frozen=True)
class Job:
    """What Hydra knows of a run besides its config."""

    folder: Path
    overrides: list[str]
    sweep: Path | None = None  # its folder
    asked: dict[str, Any] = field(default_factory=dict)  # the keys that may be `auto`, before they are resolved

    @property
    def name(self) -> str:
        telling = [each for each in self.overrides if not each.startswith(("resume=", "logger=", "logger."))]
        return " ".join(telling) or "default"

    def is_repeatable(self, config: Config) -> bool:
        """Whether the same command starts the folder's run, carries it on, or finds it finished."""
        return self.sweep is not None or config.resume == "auto"

    def finished_summary(self, config: Config) -> dict[str, Any] | None:
        """Of the folder's run, if this job is that run and has nothing left to do. Refuses to be another run."""
        if not self.is_repeatable(config) or (earlier := read_description(self.folder)) is None:
            return None
        summary = read_run_file(self.folder / "summary.json") or {}
        changes = self._other_settings(earlier, config)
        if self.sweep is None:
            if not summary.get("finished") or any(key in changes for key in _LIMITS):
                return None  # as any resume, which says what may change
            changes = {key: text for key, text in changes.items() if not is_among(key, _MACHINE)}
        require(
            not changes,
            "\n  ".join([f"{self.folder} holds a run with other settings:", *changes.values()])
            + f"\nChoose {ELSEWHERE}. To change that run on purpose: moe train resume={self.folder} KEY=VALUE",
        )
        return summary if summary.get("finished") else None

    def _other_settings(self, earlier: Description, config: Config) -> dict[str, str]:
        then = with_keys(earlier.config, self.asked | (earlier.asked or {}))  # an older run noted fewer keys, or none
        changes = differences(then, asdict(config), "the folder")
        if Path(config.data.tokenizer).parent.name == "checkpoints" and config.init_from is not None:
            changes.pop("data.tokenizer", None)  # a checkpoint's copy, whose name changes with the step
        changes = {key: text for key, text in changes.items() if not is_among(key, BOOKKEEPING)}
        if config.resume != "auto" and config.resume != earlier.source:
            changes |= differences({"resume": earlier.source}, {"resume": config.resume}, "the folder")
        return changes

    def way_on(self, config: Config, failed: bool = False) -> str:
        """After a stop: what is saved, and the command that goes on. A run that `failed` may do so again."""
        saved = checkpoints_in(self.folder)
        if not saved:
            return f"No checkpoint is saved in {self.folder}, so the same command would do its steps again."
        newest, folder = f"The newest checkpoint is of step {step_of(saved[-1])}.", shlex.quote(str(self.folder))
        if config.trainer.checkpoint == "weights":
            return f"{newest} It holds only weights, from which a new run starts with init_from={folder}"
        resume = f"moe train resume={folder}"
        if self.sweep is not None:
            how = f"repeat the command with hydra.sweep.dir={shlex.quote(str(self.sweep))}"
        elif config.resume == "auto":
            how = f"repeat the command with hydra.run.dir={folder}"
        elif config.plugins or config.callbacks:
            how = f"repeat the command with resume={folder}"
        else:
            how = resume
        if not failed:
            return f"{newest} To go on{':' if how == resume else ','} {how}"
        # A sweep refuses a job whose settings have changed.
        code = ", with its plugins and callbacks" if config.plugins or config.callbacks else ""
        change = f"resume this job alone{code}: {resume} KEY=VALUE" if self.sweep else "add it as KEY=VALUE."
        return (
            f"{newest} To go on, first mend the cause of the error, which may otherwise recur. Then: {how}\n"
            f"If the cure is another setting, {change}"
        )

    @contextlib.contextmanager
    def failure_recorded(self) -> Iterator[None]:
        """Leaves the error of a run that fails in its folder, and never in another run's.

        A lone run that fails before it has claimed the folder leaves nothing. A sweep's job must not go missing.
        """
        before = self._claim()
        try:
            yield
        except Exception as error:
            if self._claim() != before or (self.sweep and before is None and not checkpoints_in(self.folder)):
                with contextlib.suppress(OSError), lock_of(self.folder):
                    record_failure(self.folder, describe_error(error))
            raise

    @contextlib.contextmanager
    def stop_explained(self, config: Config) -> Iterator[None]:
        """For an error or Ctrl-C. A run that stops in order explains itself."""
        claim, saved = self._claim(), self._saved()
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            if self._claim() != claim and os.environ.get("RANK", "0") == "0":
                failed = isinstance(error, Exception)
                # Only a checkpoint that this command saved is known to load. An older one may be why it failed.
                if failed and self._saved() <= saved:
                    log.info(_no_headway(resumed=bool(saved) or config.resume not in (None, "auto")))
                else:
                    log.info(self.way_on(config, failed))
            raise

    def _saved(self) -> set[tuple[Path, int]]:
        """With their times, since a damaged checkpoint is replaced under the same name."""
        return {(path, path.lstat().st_mtime_ns) for path in checkpoints_in(self.folder)}

    def _claim(self) -> int | None:
        return (self.folder / "run.json").stat().st_mtime_ns if (self.folder / "run.json").exists() else None


def _no_headway(resumed: bool) -> str:
    advice = "This command saved no checkpoint. Mend the cause of the error first, or it may fail in the same way."
    if resumed:  # from damaged files, or from weights that had begun to diverge
        advice += (
            "\nIf the checkpoint that it resumed is the cause, take an earlier one or start anew, in another folder."
        )
    return advice
