"""Run folders written without training, with numbers that a test chooses."""

import contextlib
import csv
import json

from moe.report.comparison import Comparison, find_baseline
from moe.report.runs import read_runs
from moe.report.settings import pool


def write_run(folder, *overrides, loss=2.0, violation=0.5, steps=4, logged=None, config=None, counts=((6, 2, 0, 0),)):
    """Overrides with a dot, and the seed, also reach the config. A run that `logged` fewer steps has no summary."""
    resolved = {"seed": 0, "resume": None, "trainer": {"max_steps": steps}}
    typed = dict(each.split("=", 1) for each in overrides)
    for key, value in ({key: _parsed(typed[key]) for key in typed if "." in key} | (config or {})).items():
        group, name = key.split(".")
        resolved.setdefault(group, {})[name] = value
    resolved |= {key: typed[key] for key in ("seed", "resume") if key in typed}
    rows = [
        {"step": step, "train/loss": loss + 1 / step, "train/aux_loss": 1.1, "moe/max_violation": 3.0}
        | {"perf/tokens_per_s": 10.0 if step == 1 else 1000.0}
        for step in range(1, steps + 1)
    ]
    rows[-1] |= {"val/loss": loss} | ({} if violation is None else {"val/max_violation": violation})
    if typed.get("model.dense") == "true":
        rows = [{key: row[key] for key in row if "violation" not in key and "aux" not in key} for row in rows]
        counts = None
    files = {"run.json": {"overrides": overrides, "config": resolved}}
    if logged is None:
        files["summary.json"] = rows[-1] | {"finished": True}
    if counts is not None:
        files["expert_load.json"] = {"step": steps, "layers": list(range(1, len(counts) + 1)), "counts": counts}
    folder.mkdir(parents=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps({"format_version": 1} | content))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[:logged]))
    return folder


def _parsed(value):
    with contextlib.suppress(ValueError):
        return json.loads(value)
    return value


def compared(folder, *baseline):
    settings = pool(read_runs(folder))
    return Comparison(settings, find_baseline(settings, baseline) if baseline else None)


def as_dicts(table):
    return [dict(zip(table.header, row, strict=True)) for row in table.rows]


def read_csv(path):
    """A cell without quotes comes back as a number."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, quoting=csv.QUOTE_NONNUMERIC))


def write_failure(folder, message):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "error.txt").write_text(message)
