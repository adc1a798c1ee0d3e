"""`moe report SWEEP`"""

import argparse
import functools
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from moe.errors import UserError, require
from moe.report.comparison import Comparison, find_baseline
from moe.report.effects import effects
from moe.report.runs import read_runs
from moe.report.settings import pool
from moe.report.spreadsheet import write_csv
from moe.report.table import effect_notes, effects_table, left_out_table, notes, settings_table
from moe.runs.files import drop_link

log = logging.getLogger(__name__)

_FIGURE_FORMATS = (".png", ".svg", ".pdf")


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("moe report", description="Compare the runs of a sweep, in a table and a page.")
    parser.add_argument("sweep", type=Path, help="a sweep's folder, a run's, or any folder with runs under it")
    parser.add_argument(
        "--baseline",
        action="append",
        metavar="SETTING",
        help="compare with this setting: its # in the table, its KEY=VALUE or its folder; default: the lowest loss",
    )
    parser.add_argument("--csv", type=Path, metavar="FILE", help="also write the table for a spreadsheet")
    parser.add_argument("--out", type=Path, metavar="FILE", help="the page; default: SWEEP/report.html")
    parser.add_argument("--figure", type=Path, metavar="FILE", help="also write the main plots as a .png, .svg or .pdf")
    options = parser.parse_args(arguments)
    require(
        options.figure is None or options.figure.suffix.lower() in _FIGURE_FORMATS,
        f"--figure {options.figure} has no known format. End its name with one of: {', '.join(_FIGURE_FORMATS)}.",
    )
    require(
        options.csv is None or options.csv.suffix.lower() not in (".html", ".json", ".jsonl"),
        f"--csv {options.csv} could replace the page, or a run's own file. End its name with .csv.",
    )
    folder = options.sweep.expanduser()
    runs = read_runs(folder)
    settings = pool(runs)
    baseline = find_baseline(settings, options.baseline) if options.baseline else None
    comparison, by_key = Comparison(settings, baseline), effects(settings, baseline)
    if settings:
        print(settings_table(comparison).as_text(), "", *notes(comparison), "", sep="\n", flush=True)
    if by_key:
        table = effects_table(comparison, by_key).as_text()
        print("The effect of each key:", table, "", *effect_notes(comparison, by_key), "", sep="\n", flush=True)
    if (left_out := left_out_table(runs, settings)).rows:
        print("Left out of the means:", left_out.as_text(), "", sep="\n", flush=True)
    if options.csv is not None and settings:
        _write("--csv", options.csv, folder, functools.partial(write_csv, comparison))

    # Imported late, so that the table does not wait for matplotlib.
    from moe.report.figures import overview_figure
    from moe.report.page import render_page

    page = render_page("/".join(folder.resolve().parts[1:][-3:]), runs, comparison, by_key)
    _write("--out", options.out or folder / "report.html", folder, lambda path: path.write_text(page, encoding="utf-8"))
    none_trained = f"no run under {folder} began to train. See the errors above."
    require(settings or options.csv is None, f"--csv has nothing to write: {none_trained}")
    if options.figure is not None:
        require(settings, f"--figure has nothing to draw: {none_trained}")
        _write("--figure", options.figure, folder, overview_figure(settings).savefig)


def _write(option: str, path: Path, runs: Path, write: Callable[[Path], object]) -> None:
    path = path.expanduser()
    try:
        if path.parent.resolve().is_relative_to(runs.resolve()):  # which may be someone else's
            drop_link(path)
        write(path)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Name another file with {option}.") from error
    log.info(f"Wrote {path}")
