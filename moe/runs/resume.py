"""Finding the checkpoint that `resume=` means, and checking that this run may continue it."""

import logging
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from moe.config.schema import Config
from moe.config.stored import dotted_keys
from moe.errors import UserError, require
from moe.parallel.collectives import on_first_rank
from moe.runs.checkpoint import DamagedCheckpoint, Progress, verify_checkpoint
from moe.runs.paths import checkpoints_in, is_checkpoint, step_of

log = logging.getLogger(__name__)

# What fixes the function that the weights compute. The data module answers for the batches.
_FIXED = ("seed", "model.", "moe.", "router.", "topk.", "optim.name")
_FREE = ("moe.pad_to_capacity", "model.recompute", "model.compile")
# These may change, but a forgotten override would do so silently.
_TRAJECTORY = ("balance.", "optim.")
_REPORTED = (*_TRAJECTORY, "trainer.max_steps", "trainer.max_time", "trainer.grad_precision", "plugins", "callbacks.")


@dataclass(frozen=True)
class ResumePoint:
    path: Path
    progress: Progress
    damaged: list[Path]  # newer checkpoints that were passed over

    @property
    def run_folder(self) -> Path:
        return self.path.parent.parent

    def is_continued_by(self, config: Config) -> bool:
        """False for a branch: a run that leaves later checkpoints behind, or trains differently from here on."""
        whole = set(checkpoints_in(self.run_folder)) - set(self.damaged)
        changed = any(key.startswith(_TRAJECTORY) for key in changed_keys(self, config))
        return not changed and all(step_of(path) <= self.progress.step for path in whole)


def find_resume_point(resume: str, called: str = "resume=") -> ResumePoint:
    path = Path(resume).expanduser().resolve()
    if on_first_rank(lambda: is_checkpoint(path)):
        return ResumePoint(path, verify_checkpoint(path), [])
    damaged: list[Path] = []
    for candidate in reversed(on_first_rank(lambda: checkpoints_in(path))):
        try:
            return ResumePoint(candidate, verify_checkpoint(candidate), damaged)
        except DamagedCheckpoint as error:
            log.warning(f"{error} Falling back to the one before it.")
            damaged.append(candidate)
    problem = "holds no whole checkpoint" if path.exists() else "does not exist"
    raise UserError(f"{called}{resume} {problem}. Name a run's folder, or one of its checkpoints/step-* folders.")


def check_resumable(point: ResumePoint, config: Config) -> None:
    changes = changed_keys(point, config)
    refused = [text for key, text in changes.items() if key.startswith(_FIXED) and key not in _FREE]
    require(
        not refused,
        "\n  ".join([f"Cannot resume {point.path} with another model:", *refused])
        + "\nRepeat the run's overrides; its run.json lists them.",
    )
    require(
        point.progress.step <= config.trainer.max_steps,
        f"trainer.max_steps={config.trainer.max_steps} is below the checkpoint's {point.progress.step}. Raise it.",
    )


def announce(point: ResumePoint, config: Config) -> None:
    log.info(f"Resuming {point.path} after step {point.progress.step}.")
    for key, text in changed_keys(point, config).items():
        if key.startswith(_REPORTED):
            log.info(f"Changed: {text}.")


def check_pruning(point: ResumePoint, config: Config, overrides: list[str]) -> None:
    """Forgetting the override must not delete the checkpoints that the run was told to keep."""
    then, now = point.progress.config["trainer"]["keep_checkpoints"], config.trainer.keep_checkpoints
    require(
        now is None or now >= (then or math.inf) or any("trainer.keep_checkpoints=" in each for each in overrides),
        f"The run had trainer.keep_checkpoints={show(then)}, and {now} would delete some of its checkpoints. "
        "Type the value that you want.",
    )
    kept_best = dotted_keys(point.progress.config)["trainer.keep_best"]
    require(
        config.trainer.keep_best or not kept_best or any("trainer.keep_best=" in each for each in overrides),
        "The run had trainer.keep_best=true, and false would delete its best checkpoint. Type the value that you want.",
    )


def changed_keys(point: ResumePoint, config: Config) -> dict[str, str]:
    then, now = dotted_keys(point.progress.config), dotted_keys(asdict(config))
    differing = (key for key in now | then if now.get(key) != then.get(key))
    return {key: f"{key}={show(now.get(key))} (the checkpoint has {show(then.get(key))})" for key in differing}


def show(value: Any) -> str:
    """As it is typed in an override."""
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
