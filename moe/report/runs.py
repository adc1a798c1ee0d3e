"""Reading the runs under a folder, in whatever state they are. docs/checkpoints.md describes the files."""

import logging
import math
import os
import re
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from moe.config.stored import dotted_keys
from moe.errors import UserError, require
from moe.runs.description import FORMAT_VERSION, stored_fingerprint
from moe.runs.failure import read_failure
from moe.runs.files import read_json
from moe.runs.folder import read_rows

log = logging.getLogger(__name__)

LOSS, SPEED = "val/loss", "perf/tokens_per_s"
VAL_VIOLATION, STEP_VIOLATION = "val/max_violation", "moe/max_violation"


class StoredLoad(NamedTuple):
    step: int
    layers: list[int]
    counts: list[list[int]]  # [L, E]
    sources: dict[str, list[list[int]]]  # the same for each source of a mix


@dataclass
class Run:
    path: Path
    name: str  # its folder, within the sweep's
    state: str = "finished"  # or failed, unfinished or unreadable
    reason: str = ""  # why it is not finished
    config: dict[str, Any] = field(default_factory=dict)  # by dotted key; empty if the run died before it wrote one
    typed: dict[str, str] = field(default_factory=dict)  # the overrides
    rows: list[dict[str, Any]] = field(default_factory=list)
    load: StoredLoad | None = None

    @property
    def finished(self) -> bool:
        return self.state == "finished"

    def curve(self, metric: str) -> dict[int, float]:
        """The finite values by step."""
        return {row["step"]: row[metric] for row in self.rows if _is_finite(row.get(metric))}

    def result(self, metric: str) -> float | None:
        """The last step's value. A speed is the median instead, which a slow start or a busy moment does not move."""
        curve = self.curve(metric)
        if not curve:
            return None
        return statistics.median(curve.values()) if metric.startswith("perf/") else curve.get(self.rows[-1]["step"])


def read_runs(folder: Path) -> list[Run]:
    """In the order of their folders' names, which for numbered jobs is the sweep's."""
    remedy = "Name a sweep's folder, such as multirun/DATE/TIME, or a run's."
    require(folder.is_dir(), f"{folder} {'is not a folder' if folder.exists() else 'does not exist'}. {remedy}")
    names = {path: str(path.relative_to(folder)) for path in _run_folders(folder)}
    require(names, f"{folder} holds no runs: there is no run.json or error.txt under it. {remedy}")
    names = {path: folder.resolve().name if name == "." else name for path, name in names.items()}
    return [_read_run(path, printable(name)) for path, name in names.items()]


def printable(text: str) -> str:
    """Control characters would steer a terminal, and a file name's stray bytes cannot be encoded."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def _run_folders(folder: Path) -> Iterator[Path]:
    def warn(error: OSError) -> None:
        log.warning(f"Cannot look for runs in {error.filename}: {error.strerror}.")

    def by_number(name: str) -> list[Any]:
        return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]

    seen = set()  # links let a user gather runs from several sweeps, and may lead to one folder twice
    for parent, children, files in os.walk(folder, onerror=warn, followlinks=True):
        path = Path(parent)
        if path.resolve() in seen:
            children.clear()
            continue
        seen.add(path.resolve())
        children.sort(key=by_number)
        if "run.json" in files or "error.txt" in files:
            children[:] = [child for child in children if child not in ("checkpoints", "wandb")]
            yield path


def _read_run(path: Path, name: str) -> Run:
    run = Run(path, name)
    try:
        if (description := _read_json(path / "run.json")) is not None:
            config, overrides = description.get("config"), description.get("overrides")
            if not (isinstance(config, dict) and isinstance(overrides, list)):
                raise ValueError("run.json lacks the config or the overrides")
            run.config = dotted_keys(config)
            if tokens := stored_fingerprint(path):
                run.config["data.tokens"] = tokens[:12]
            run.typed = {key.lstrip("+~"): value for key, _, value in (str(each).partition("=") for each in overrides)}
        # Before the rows: a run may finish while it is being read, and its summary promises the last row.
        summary = _read_json(path / "summary.json") or {}
        run.rows = _read_rows(path)
        run.state, run.reason = _judge(run, read_failure(path), summary)
    except UserError:
        raise
    except (OSError, ValueError) as error:
        run.state, run.reason = "unreadable", str(error)
    run.load = _read_load(path / "expert_load.json")
    return run


def _judge(run: Run, failure: str | None, summary: dict[str, Any]) -> tuple[str, str]:
    if failure is not None:
        return "failed", failure.strip()
    last, steps = run.rows[-1] if run.rows else {"step": 0}, run.config.get("trainer.max_steps")
    if not summary.get("finished"):
        return "unfinished", f"still running or stopped; logged step {last['step']} of {steps}"
    if not _is_finite(last.get(LOSS)) or last["step"] != (summary.get("step") if summary.get("stopped_by") else steps):
        return "unreadable", "metrics.jsonl lacks the last step's validation"
    return "finished", ""


def _read_json(path: Path) -> dict[str, Any] | None:
    if (content := read_json(path)) is None:
        return None
    version = content.get("format_version", FORMAT_VERSION)
    require(
        version in range(1, FORMAT_VERSION + 1),
        f"{path} has format_version {version!r}, and this release reads up to {FORMAT_VERSION}. Upgrade moe-recipes.",
    )
    return content


def _read_rows(path: Path) -> list[dict[str, Any]]:
    # A deep model logs hundreds of per-layer keys a row, which the report does not show.
    by_layer = re.compile(r"(?!tokens/|val_loss/).*/layer_")
    rows = {row["step"]: {key: row[key] for key in row if not by_layer.match(key)} for row in read_rows(path)}
    return [rows[step] for step in sorted(rows)]


def _read_load(path: Path) -> StoredLoad | None:
    """A damaged file costs its picture, and not the run's numbers."""
    try:
        if (content := _read_json(path)) is None or content["layers"] == []:
            return None
        layers = [int(layer) for layer in content["layers"]]
        sources = {name: _counts(each, layers) for name, each in dict(content.get("sources", {})).items()}
        counts = _counts(content["counts"], layers)
        if any(len(each[0]) != len(counts[0]) for each in sources.values()):
            raise ValueError("its sources differ in their number of experts")
        return StoredLoad(int(content["step"]), layers, counts, sources)
    except UserError:
        raise
    except (OSError, ValueError, TypeError, KeyError, OverflowError) as error:
        log.warning(f"{path} is damaged, and gets no heat map: {error}.")
        return None


def _counts(stored: Any, layers: list[int]) -> list[list[int]]:
    counts = np.array(stored, dtype=np.int64)
    if counts.ndim != 2 or len(counts) != len(layers) or counts.min() < 0:
        raise ValueError("it does not hold one row of counts a layer")
    return counts.tolist()


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
