"""A run's folder, which its first rank alone writes. docs/checkpoints.md describes the files."""

import contextlib
import itertools
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from moe.atomic import discard_leftovers, rename, write_json, write_text
from moe.errors import UserError, describe_error, require
from moe.runs.expert_load import ExpertLoad
from moe.runs.paths import checkpoints_in, step_of

if TYPE_CHECKING:  # it imports torch, which `moe report` does without
    from moe.runs.resume import ResumePoint

FORMAT_VERSION = 1
_ELSEWHERE = "another hydra.run.dir (in a sweep, hydra.sweep.dir)"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.history: list[dict[str, Any]] = []  # the rows from before a resume
        self.last_row: dict[str, Any] = {}
        self._val_losses: dict[int, float] = {}  # by step
        self._metrics = path / "metrics.jsonl"
        self._lock = FileLock(path / ".lock")

    def open(self, description: dict[str, Any], point: "ResumePoint | None") -> None:
        """Claims the folder, unless that would overwrite another run's checkpoints."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            raise UserError(f"Another run is writing to {self.path}. Choose {_ELSEWHERE}.") from None
        if point is not None and point.run_folder == self.path:
            self._make_way_after(point)
        else:
            require(
                not checkpoints_in(self.path),
                f"{self.path} holds another run's checkpoints. Continue that run with resume={self.path}, "
                f"or choose {_ELSEWHERE}.",
            )
            for name in ("metrics.jsonl", "metrics.csv", "summary.json", "run.json", "expert_load.json"):
                _set_aside(self.path / name, "old")
        for leftover in self.path.glob("checkpoints/.step-*"):
            shutil.rmtree(leftover)
        discard_leftovers(self.path)
        for outdated in ("summary.json", "error.txt"):
            (self.path / outdated).unlink(missing_ok=True)

        if point is not None:
            self.history = [row for row in read_rows(point.run_folder) if row["step"] <= point.progress.step]
            self.last_row = self.history[-1] if self.history else {}
            self._val_losses = {row["step"]: row["val/loss"] for row in self.history if "val/loss" in row}
        write_text(self._metrics, "".join(json.dumps(row) + "\n" for row in self.history))
        write_json(self.path / "run.json", {"format_version": FORMAT_VERSION, **description})

    def _make_way_after(self, point: "ResumePoint") -> None:
        later = [path for path in checkpoints_in(self.path) if step_of(path) > point.progress.step]
        require(
            set(later) <= set(point.damaged),
            f"{self.path} has checkpoints after {point.path.name}, which this run would overwrite. "
            f"Use resume={self.path} for the newest, or choose {_ELSEWHERE} to branch off.",
        )
        for path in later:
            _set_aside(path, "damaged")

    def append(self, row: dict[str, Any], load: ExpertLoad | None) -> None:
        if load is not None:
            content = {"format_version": FORMAT_VERSION, "step": row["step"], **load._asdict()}
            write_text(self.path / "expert_load.json", json.dumps(content) + "\n")
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")
            if "val/loss" in row:  # a checkpoint may follow, and should not outlive its row
                file.flush()
                os.fsync(file.fileno())
                self._val_losses[row["step"]] = row["val/loss"]
        self.last_row = row

    def best(self) -> tuple[float, Path] | None:
        """The lowest validation loss among the checkpoints that are here, and that checkpoint."""
        validated = (path for path in checkpoints_in(self.path) if step_of(path) in self._val_losses)
        return min(((self._val_losses[step_of(path)], path) for path in validated), default=None)

    def prune(self, keep: int, keep_best: bool) -> None:
        best = self.best() if keep_best else None
        for path in checkpoints_in(self.path)[:-keep]:
            if best is not None and path == best[1]:
                continue
            # Renamed first, so that a crash leaves no half-deleted checkpoint under a real name.
            doomed = path.with_name(f".{path.name}.pruned")
            rename(path, doomed)
            shutil.rmtree(doomed)

    def write_summary(self, facts: dict[str, Any]) -> None:
        write_json(self.path / "summary.json", {"format_version": FORMAT_VERSION, **self.last_row, **facts})

    def close(self) -> None:
        self._lock.release()


@contextlib.contextmanager
def failure_recorded(path: Path, in_sweep: bool) -> Iterator[None]:
    """Leaves the error of a run that fails in its folder, as error.txt, and never in another run's.

    A lone run that fails before it has claimed the folder leaves nothing. A sweep's job must not go missing.
    """

    def claim() -> int | None:
        return (path / "run.json").stat().st_mtime_ns if (path / "run.json").exists() else None

    before = claim()
    try:
        yield
    except Exception as error:
        if claim() != before or (in_sweep and before is None and not checkpoints_in(path)):
            # Timeout is an OSError: the lock is then another run's.
            with contextlib.suppress(OSError), FileLock(path / ".lock", timeout=0):
                (path / "error.txt").write_text(describe_error(error) + "\n", encoding="utf-8")
        raise


def read_rows(run: Path) -> Iterator[dict[str, Any]]:
    """Of its metrics.jsonl, without a line that is being written or that a crash cut short."""
    with contextlib.suppress(FileNotFoundError), (run / "metrics.jsonl").open("rb") as lines:
        for line in lines:
            try:
                row = json.loads(line)
            except ValueError:
                continue
            if isinstance(row, dict) and isinstance(row.get("step"), int):
                yield row


def _set_aside(path: Path, label: str) -> None:
    if path.exists() and (path.is_dir() or path.stat().st_size):
        names = (path.with_name(f"{path.name}.{label}-{number}") for number in itertools.count(1))
        rename(path, next(name for name in names if not name.exists()))
