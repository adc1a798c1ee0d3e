"""A run's folder, which its first rank alone writes. docs/checkpoints.md describes the files."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from moe.atomic import discard, discard_leftovers, flush, rename, write_json, write_text
from moe.errors import UserError, require
from moe.runs.description import FORMAT_VERSION, Description
from moe.runs.expert_load import ExpertLoad
from moe.runs.failure import forget_failure
from moe.runs.files import drop_link, set_aside, writing
from moe.runs.paths import checkpoints_in, step_of

if TYPE_CHECKING:  # it imports torch, which `moe report` does without
    from moe.runs.resume import ResumePoint

__all__ = ["ELSEWHERE", "FORMAT_VERSION", "STACKS", "RunFolder", "lock_of", "read_rows"]

ELSEWHERE = "another hydra.run.dir (in a sweep, hydra.sweep.dir)"
STACKS = "stacks"
_RECORDS = ("metrics.jsonl", "metrics.csv", "summary.json", "run.json", "expert_load.json", "wandb.json")
_WRITTEN_INTO = ("checkpoints", "tensorboard", "wandb", ".wandb")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.history: list[dict[str, Any]] = []  # the rows from before a resume
        self.last_row: dict[str, Any] = {}
        self._val_losses: dict[int, float] = {}  # by step
        self._metrics = path / "metrics.jsonl"
        self._lock: FileLock | None = None

    def open(self, description: Description, point: "ResumePoint | None") -> None:
        """Claims the folder, unless that would overwrite another run's checkpoints or write outside it."""
        for name in _WRITTEN_INTO:
            require(
                not (self.path / name).is_symlink(),
                f"{self.path / name} is a link, and a run writes only inside its folder. Put the folder itself in its "
                f"place, or choose {ELSEWHERE}.",
            )
        try:
            self._lock = lock_of(self.path)
            self._lock.acquire()
        except Timeout:
            raise UserError(f"Another run is writing to {self.path}. Wait for it, or choose {ELSEWHERE}.") from None
        in_place = point is not None and point.run_folder == self.path
        if point is not None and in_place:
            self._make_way_after(point)
        else:
            require(
                not checkpoints_in(self.path),
                f"{self.path} holds another run's checkpoints. Continue that run with resume={self.path}, "
                f"or choose {ELSEWHERE}.",
            )
        if point is not None and point.history is not None:
            self.history = [row for row in read_rows(point.history) if row["step"] <= point.progress.step]
            self.last_row = self.history[-1] if self.history else {}
            self._val_losses = {row["step"]: row["val/loss"] for row in self.history if "val/loss" in row}

        with writing(self.path):
            self._clear(keeps_records=point is not None and point.history == self.path)
            write_text(self._metrics, "".join(json.dumps(row) + "\n" for row in self.history))
            description.write(self.path)

    def _make_way_after(self, point: "ResumePoint") -> None:
        others = set(checkpoints_in(self.path)) - {point.path, *point.damaged}
        require(
            point.history is not None or not others,
            f"{point.path} was copied from another run than that of {self.path}. To continue it in a new folder, use "
            f"resume={point.path} without this hydra.run.dir. To continue the folder's own run, move it away.",
        )
        later = [path for path in checkpoints_in(self.path) if step_of(path) > point.progress.step]
        require(
            set(later) <= set(point.damaged),
            f"{self.path} has checkpoints after {point.path.name}, which this run would overwrite. "
            f"Use resume={self.path} for the newest, or choose {ELSEWHERE} to branch off.",
        )
        for path in later:
            set_aside(path, "damaged")
            discard(path)  # an empty one is not set aside

    def _clear(self, keeps_records: bool) -> None:
        """Of what the last command here left."""
        forget_failure(self.path)
        for name in () if keeps_records else _RECORDS:
            set_aside(self.path / name, "old")
        (self.path / "summary.json").unlink(missing_ok=True)
        for leftover in self.path.glob("checkpoints/.step-*"):
            discard(leftover)
        discard_leftovers(self.path)
        drop_link(stacks := self.path / STACKS)
        for file in stacks.glob("rank-*.txt"):
            if not file.lstat().st_size:
                file.unlink()
        set_aside(stacks, "old")

    def append(self, row: dict[str, Any], load: ExpertLoad | None) -> None:
        if load is not None:
            content = {"format_version": FORMAT_VERSION, "step": row["step"], **load._asdict()}
            with writing(self.path / "expert_load.json"):
                write_text(self.path / "expert_load.json", json.dumps(content) + "\n")
        with writing(self._metrics), self._metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")
        if "val/loss" in row:
            self._val_losses[row["step"]] = row["val/loss"]
        self.last_row = row

    def flush(self) -> None:
        """Before a checkpoint appears, which must not outlive its rows."""
        flush(self._metrics)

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
            discard(doomed)

    def write_summary(self, facts: dict[str, Any]) -> None:
        with writing(self.path / "summary.json"):
            write_json(self.path / "summary.json", {"format_version": FORMAT_VERSION, **self.last_row, **facts})

    def close(self) -> None:
        if self._lock is not None:
            self._lock.release()


def lock_of(run: Path) -> FileLock:
    """Taking it raises `Timeout`, an OSError, while another run holds it."""
    drop_link(run / ".lock")
    return FileLock(run / ".lock", timeout=0)


def read_rows(run: Path) -> Iterator[dict[str, Any]]:
    """Of its metrics.jsonl, without a line that is being written or that a crash cut short."""
    if not (run / "metrics.jsonl").is_file():
        return
    with (run / "metrics.jsonl").open("rb") as lines:
        for line in lines:
            with contextlib.suppress(ValueError, RecursionError):
                row = json.loads(line)
                if isinstance(row, dict) and isinstance(row.get("step"), int):
                    yield {name: value for name, value in row.items() if isinstance(value, int | float)}
