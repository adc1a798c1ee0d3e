"""Finding the checkpoint that `resume=` means, and checking that this run may continue it."""

import logging
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TypeVar

from moe.config.schema import Config
from moe.config.stored import dotted_keys
from moe.errors import UserError, require
from moe.parallel.collectives import on_first_rank
from moe.runs.checkpoint import open_checkpoint, verify_checkpoint
from moe.runs.description import FREE_IN_A_MODEL, read_description
from moe.runs.manifest import DamagedCheckpoint, Progress
from moe.runs.paths import checkpoints_in, is_checkpoint, run_named_by, step_of
from moe.runs.stored_config import differences, show

log = logging.getLogger(__name__)
T = TypeVar("T")

# What fixes the function that the weights compute. The data module answers for the batches.
_FIXED = ("seed", "model.", "moe.", "router.", "topk.", "lora.", "optim.name")
# These may change, but a forgotten override would do so silently.
_TRAJECTORY = ("balance.", "optim.")
_OF_THE_TRAINER = (
    *("trainer.max_steps", "trainer.max_time", "trainer.checkpoint"),
    *("trainer.precision", "trainer.grad_precision", "trainer.fp8_min_width", "trainer.fp8_attention_projections"),
)
_REPORTED = (*_TRAJECTORY, *_OF_THE_TRAINER, "plugins", "callbacks.")


@dataclass(frozen=True)
class ResumePoint:
    path: Path
    progress: Progress
    damaged: list[Path]  # newer checkpoints that were passed over
    run_folder: Path | None  # that it lies in
    history: Path | None  # the same, unless the checkpoint was copied there from another run

    def is_continued_by(self, config: Config) -> bool:
        """False for a branch: a run that leaves later checkpoints behind, or trains differently from here on."""
        whole = set(checkpoints_in(self.history) if self.history else ()) - set(self.damaged)
        changed = any(key.startswith(_TRAJECTORY) for key in changed_keys(self, config))
        return not changed and all(step_of(path) <= self.progress.step for path in whole)


def newest_whole(source: str, attempt: Callable[[Path], T], called: str) -> tuple[Path, T, list[Path]]:
    """The newest checkpoint of `source` in which `attempt` meets no damage, its result, and those passed over."""
    path = on_first_rank(lambda: _located(Path(source).expanduser()))
    if on_first_rank(lambda: is_checkpoint(path)):
        return path, attempt(path), []
    damaged: list[Path] = []
    for candidate in reversed(on_first_rank(lambda: checkpoints_in(run_named_by(path)))):
        try:
            return candidate, attempt(candidate), damaged
        except DamagedCheckpoint as error:
            log.warning(f"{error} It is passed over.")
            damaged.append(candidate)
    require(
        not damaged,
        f"Every checkpoint of {path} is damaged: {', '.join(each.name for each in damaged)}. Restore one from a copy, "
        "or train again from the start, in another folder and without resume=.",
    )
    require(
        not (path / "run.json").exists(),
        f"{called}{source} holds no whole checkpoint: it stopped before its first, or saves none. Train it from the "
        "start, with the overrides in its run.json.",
    )
    problem = "holds no whole checkpoint" if path.exists() else "does not exist"
    raise UserError(f"{called}{source} {problem}. Name a run's folder, or one of its checkpoints/step-* folders.")


def _located(path: Path) -> Path:
    """A checkpoint that is a link belongs to the run in which the link lies."""
    if path.parent.name == "checkpoints" and is_checkpoint(path):
        return path.parents[1].resolve() / "checkpoints" / path.name
    return path.resolve()


def find_resume_point(resume: str, thorough: bool = False) -> ResumePoint:
    """Unless `thorough`, damage to its tensors shows only when they are loaded."""
    path, progress, damaged = newest_whole(resume, verify_checkpoint if thorough else open_checkpoint, "resume=")
    if path.parent.name != "checkpoints":
        return ResumePoint(path, progress, damaged, None, None)
    run = path.parents[1]
    described = on_first_rank(lambda: read_description(run))
    return ResumePoint(path, progress, damaged, run, run if described is None or described.owns(progress) else None)


def check_resumable(point: ResumePoint, config: Config) -> None:
    require(
        not point.progress.weights_only,
        f"{point.path} was saved with trainer.checkpoint=weights, so its run cannot go on. Start a new run from it, in "
        f"another folder, with init_from={point.path}.",
    )
    changes = changed_keys(point, config)
    # With `auto` the command describes the run from its first weights on.
    fixed = (*_FIXED, "init_from") if config.resume == "auto" else _FIXED
    refused = [text for key, text in changes.items() if key.startswith(fixed) and key not in FREE_IN_A_MODEL]
    require(
        not refused,
        "\n  ".join([f"Cannot resume {point.path} with another model:", *refused])
        + "\nRepeat the run's overrides, or give resume= its folder and no recipe, which takes its own config.",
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
    require(
        now is None or config.trainer.checkpoint != "weights" or point.progress.weights_only,
        f"With trainer.checkpoint=weights, trainer.keep_checkpoints={now} would delete every checkpoint that the run "
        "can resume from. Add trainer.keep_checkpoints=null, or go on in another hydra.run.dir.",
    )
    kept_best = dotted_keys(point.progress.config)["trainer.keep_best"]
    require(
        config.trainer.keep_best or not kept_best or any("trainer.keep_best=" in each for each in overrides),
        "The run had trainer.keep_best=true, and false would delete its best checkpoint. Type the value that you want.",
    )


def changed_keys(point: ResumePoint, config: Config) -> dict[str, str]:
    return differences(point.progress.config, asdict(config), "the checkpoint")
