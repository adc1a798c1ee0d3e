"""Where checkpoints lie in a run's folder."""

import re
from pathlib import Path

_NAME = re.compile(r"step-(\d{8,})")


def checkpoint_path(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:08d}"


def checkpoints_in(run: Path) -> list[Path]:
    """Oldest first. Half-written ones have other names."""
    return sorted((path for path in run.glob("checkpoints/step-*") if _NAME.fullmatch(path.name)), key=step_of)


def run_named_by(path: Path) -> Path:
    """A run's checkpoints/ stands for the run, though a run's own folder may have that name too."""
    return path.parent if path.name == "checkpoints" and not checkpoints_in(path) and any(path.glob("step-*")) else path


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def is_checkpoint(path: Path) -> bool:
    """By its look, whole or not. One that was renamed still counts."""
    return path.is_dir() and bool(_NAME.fullmatch(path.name) or (path / ".metadata").exists())
