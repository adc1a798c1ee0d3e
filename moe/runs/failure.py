"""Why a run failed, as its folder records it."""

import contextlib
from pathlib import Path

from moe.atomic import write_text
from moe.runs.files import read_json, set_aside

# error.txt may be a file of the user's own. It is ours if it equals this hidden copy.
_RECORD, _SHOWN = ".error", "error.txt"


def record_failure(run: Path, message: str) -> None:
    with contextlib.suppress(OSError):  # a full disk may be the failure
        if _text(run / _SHOWN) in (None, _text(run / _RECORD)):
            write_text(run / _SHOWN, message + "\n")
        write_text(run / _RECORD, message + "\n")


def read_failure(run: Path) -> str | None:
    return _text(run / _RECORD) or (None if _keeps_a_record(run) else _text(run / _SHOWN))


def forget_failure(run: Path) -> None:
    """Before run.json is written anew."""
    if _text(run / _SHOWN) == _text(run / _RECORD):
        (run / _SHOWN).unlink(missing_ok=True)
    elif (run / "run.json").exists() and not _keeps_a_record(run):
        set_aside(run / _SHOWN, "old")
    (run / _RECORD).unlink(missing_ok=True)


def _keeps_a_record(run: Path) -> bool:
    """The first release wrote error.txt alone, and no id."""
    try:
        return "id" in (read_json(run / "run.json") or {})
    except ValueError:
        return False


def _text(path: Path) -> str | None:
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else None
