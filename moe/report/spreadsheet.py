"""The table of settings as CSV: one value a cell, numbers in full, and text that a spreadsheet leaves alone."""

import csv
import re
from pathlib import Path

from moe.report.comparison import Comparison
from moe.report.noise import estimate
from moe.report.runs import LOSS, SPEED, STEP_VIOLATION, VAL_VIOLATION
from moe.report.settings import Setting

Cell = str | float | None

_NAMES = {LOSS: "val_loss", VAL_VIOLATION: "val_violation", STEP_VIOLATION: "step_violation", SPEED: "tokens_per_s"}
# A spreadsheet takes other beginnings for a formula, a number or a date, in quotes or not.
_PLAIN_START = re.compile(r"\(?[^\W\d]|[.~]*/|\[")
_CONVERTED_WORD = re.compile(
    r"(true|false) *$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[-/., ]*\d[-/.,:\d ]*$", re.IGNORECASE
)
# Where the decimal mark is a comma, Excel starts a cell at each semicolon.
_INNER_FORMULA = re.compile(r'(?<=;)(?=[ "]*[-+=@])')


def write_csv(comparison: Comparison, path: Path) -> None:
    rows = [_row(setting, comparison) for setting in comparison.ranked]
    with path.open("w", encoding="utf-8-sig", newline="") as file:  # without the mark, Excel assumes a legacy encoding
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(_as_text(name) for name, _ in rows[0])
        writer.writerows([cell for _, cell in row] for row in rows)


def _row(setting: Setting, comparison: Comparison) -> list[tuple[str, Cell]]:
    cells: dict[str, Cell] = {
        "seeds": len(setting.by_seed(LOSS)),
        "left_out": sum(not run.finished for run in setting.runs),
    }
    for metric, name in _NAMES.items():
        values = setting.by_seed(metric).values()
        cells[name], cells[f"{name}_sd"] = estimate(values) if values else (None, None)
    for metric, name in ((LOSS, "loss"), (comparison.violation, "violation")):
        gap, reference = comparison.gap(setting, metric), comparison.reference(metric)
        cells[f"{name}_against"] = reference.number if reference and setting.by_seed(metric) else None
        cells[f"{name}_gap"] = gap.mean if gap else None
        cells[f"{name}_gap_low"], cells[f"{name}_gap_high"] = gap.interval if gap and gap.interval else (None, None)
        cells[f"{name}_verdict"] = gap.verdict if gap else None
    cells["folders"] = _as_text(" | ".join(run.name for run in setting.runs))
    return [("setting", setting.number), *((key, _value(setting, key)) for key in setting.keys), *cells.items()]


def _value(setting: Setting, key: str) -> Cell:
    """The config knows the type: optim.lr=1e-2 is a number, and data.path=007 is not."""
    resolved = setting.runs[0].config.get(key)
    if isinstance(resolved, bool):
        return setting.config[key]
    return resolved if isinstance(resolved, int | float) else _as_text(setting.keys[key])


def _as_text(text: str) -> str:
    text = _INNER_FORMULA.sub("'", text)
    return text if not text or (_PLAIN_START.match(text) and not _CONVERTED_WORD.match(text)) else f"'{text}"
