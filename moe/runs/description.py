"""A run's run.json, and what a command needs to know of a stored run before it starts."""

import contextlib
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from moe.atomic import write_json
from moe.errors import UserError, require
from moe.runs.files import read_json
from moe.runs.manifest import MANIFEST, DamagedCheckpoint, Progress, read_manifest
from moe.runs.paths import checkpoints_in, is_checkpoint, run_named_by
from moe.runs.stored_config import check_config, differences, has_type, is_among

FORMAT_VERSION = 1
FREE_IN_A_MODEL = ("moe.pad_to_capacity", "model.recompute", "model.compile")
_IDENTITY = ("seed", "model", "moe", "router", "topk", "lora", "data.seq_len", "data.global_batch", "optim.name")


@dataclass(frozen=True)
class Description:
    """The first release wrote only the first four."""

    name: str | None
    overrides: list[str]
    sweep: str | None
    config: dict[str, Any]
    version: str | None = None
    id: str | None = None  # as its checkpoints have it
    asked: dict[str, Any] | None = None  # the keys that may be `auto`, before they were resolved
    source: str | None = None  # the `resume` with which this folder began
    data_fingerprint: str | None = None

    def write(self, run: Path) -> None:
        write_json(run / "run.json", {"format_version": FORMAT_VERSION, **asdict(self)})

    def owns(self, progress: Progress) -> bool:
        """False for a checkpoint that was copied here from another run."""
        if self.id is not None and progress.asked is not None:
            return self.id == progress.wandb_id
        # Without ids, by the config: all of it, or after a resume what that could not change.
        changed = differences(progress.config, self.config, "")
        if self.config["resume"] is None:
            return not changed
        return not any(is_among(key, _IDENTITY) for key in changed if key not in FREE_IN_A_MODEL)


def read_run_file(path: Path) -> dict[str, Any] | None:
    try:
        content = read_json(path)
    except ValueError as error:
        raise _damaged(path, str(error)) from None
    version = (content or {}).get("format_version", FORMAT_VERSION)
    require(
        version in range(1, FORMAT_VERSION + 1),
        f"{path} has format_version {version!r}, and this release reads up to {FORMAT_VERSION}. Upgrade moe-recipes.",
    )
    return content


def read_description(run: Path) -> Description | None:
    if (content := read_run_file(path := run / "run.json")) is None:
        return None
    for field in fields(Description):
        if not has_type(content.get(field.name), field.type):
            raise _damaged(path, f"it has no valid {field.name}")
    check_config(content["config"], path)
    if content.get("id") is None and (resume := content["config"].get("resume")):
        # The first release has only the last `resume`, which tells the source unless it names this very run.
        content["source"] = None if Path(resume).resolve().is_relative_to(run.resolve()) else resume
    return Description(**{field.name: content.get(field.name) for field in fields(Description)})  # type: ignore[arg-type]


def _damaged(path: Path, problem: str) -> UserError:
    return UserError(f"{path} is damaged: {problem}. Restore it or move it away; the checkpoints do without it.")


def stored_fingerprint(run: Path) -> str | None:
    """Of the tokens that the run read. The first release has it in its checkpoints only."""
    for file in (run / "run.json", *(path / MANIFEST for path in checkpoints_in(run)[-1:])):
        with contextlib.suppress(ValueError, OSError):
            if isinstance(fingerprint := (read_json(file) or {}).get("data_fingerprint"), str):
                return fingerprint
    return None


def stored_run(source: Path) -> tuple[Description, Path] | None:
    """How the run that `resume=source` continues was set up, and its checkpoint. None if there is none."""
    run = None if is_checkpoint(source) else run_named_by(source)
    for path in [source] if run is None else reversed(checkpoints_in(run)):
        with contextlib.suppress(DamagedCheckpoint):
            progress = read_manifest(path).progress
            check_config(progress.config, path / MANIFEST)
            described = None if run is None else read_description(run)
            if described is None or not described.owns(progress):
                described = Description(None, [], None, progress.config, asked=progress.asked)
            return described, path
    return None
