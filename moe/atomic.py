"""The one way to write a file or a folder so that a crash leaves the old content or the new, never a part."""

import contextlib
import glob
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path at which to make a file or a folder, which becomes `path` if no error is raised."""
    partial = partial_path(path)
    try:
        yield partial
        publish(partial, path)
    finally:
        discard(partial)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def partial_path(path: Path) -> Path:
    """Hidden, and new each time, so that two writers cannot mix their bytes even where locks do not reach."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")


def publish(partial: Path, path: Path) -> None:
    for written in (*partial.rglob("*"), partial):
        flush(written)
    rename(partial, path)


def rename(source: Path, target: Path) -> None:
    """On disk when it returns."""
    source.replace(target)
    flush(target.parent)


def discard(partial: Path) -> None:
    """A link is removed, and not what it leads to."""
    if partial.is_dir() and not partial.is_symlink():
        shutil.rmtree(partial, ignore_errors=True)
    else:
        with contextlib.suppress(OSError):
            partial.unlink()


def discard_leftovers(folder: Path, prefix: str = "") -> None:
    """Of writers that were killed. The caller holds the lock that keeps live ones away from names with `prefix`."""
    for partial in folder.glob(f".{glob.escape(prefix)}*.partial"):
        discard(partial)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
