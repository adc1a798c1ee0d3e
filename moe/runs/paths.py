"""Where checkpoints lie in a run's folder."""

import re
from pathlib import Path

_NAME = re.compile(r"step-(\d{8,})")


def checkpoint_path(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:08d}"


def checkpoints_in(folder: Path) -> list[Path]:
    """Of a run's folder or its checkpoints/, oldest first. Half-written ones have other names."""
    found = folder.glob("step-*" if folder.name == "checkpoints" else "checkpoints/step-*")
    return sorted((path for path in found if _NAME.fullmatch(path.name)), key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def is_checkpoint(path: Path) -> bool:
    """By its look, whole or not. One that was renamed still counts."""
    return path.is_dir() and bool(_NAME.fullmatch(path.name) or (path / ".metadata").exists())
