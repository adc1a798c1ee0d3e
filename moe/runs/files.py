"""Reading and moving the files of a folder that anyone may have written."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moe.atomic import rename
from moe.errors import UserError

_DEEPEST = 32


def read_json(path: Path) -> dict[str, Any] | None:
    """None if there is no such file. Raises ValueError, with the file's name, unless it holds an object."""
    if not path.is_file():
        return None
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path.name} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path.name} holds no JSON object")
    level: list[Any] = [content]
    for _ in range(_DEEPEST):
        containers = (each.values() if isinstance(each, dict) else each for each in level)
        level = [inner for each in containers for inner in each if isinstance(inner, dict | list)]
    if level:
        raise ValueError(f"{path.name} is nested more than {_DEEPEST} deep")
    return content


def set_aside(path: Path, label: str) -> None:
    """Under the first free name of the form NAME.LABEL-N. An empty file or folder is not worth keeping."""
    if path.is_symlink() or (any(path.iterdir()) if path.is_dir() else path.exists() and path.stat().st_size):
        names = (path.with_name(f"{path.name}.{label}-{number}") for number in itertools.count(1))
        rename(path, next(name for name in names if not os.path.lexists(name)))


def drop_link(path: Path) -> None:
    """For a file that a library opens for writing, which would write to the link's target."""
    if path.is_symlink():
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """The error of a write to a full disk names no file."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Could not write {path}: {error.strerror or error}. Make room on that disk, or make it writable."
        ) from error
