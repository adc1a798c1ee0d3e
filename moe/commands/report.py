"""`moe report SWEEP`"""

import argparse
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from moe.errors import UserError, require
from moe.report.runs import read_runs
from moe.report.settings import pool
from moe.report.table import left_out_table, notes, settings_table
from moe.runs.files import drop_link

log = logging.getLogger(__name__)

_FIGURE_FORMATS = (".png", ".svg", ".pdf")


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("moe report", description="Compare the runs of a sweep, in a table and a page.")
    parser.add_argument("sweep", type=Path, help="a sweep's folder, a run's, or any folder with runs under it")
    parser.add_argument("--out", type=Path, metavar="FILE", help="the page; default: SWEEP/report.html")
    parser.add_argument("--figure", type=Path, metavar="FILE", help="also write the main plots as a .png, .svg or .pdf")
    options = parser.parse_args(arguments)
    require(
        options.figure is None or options.figure.suffix.lower() in _FIGURE_FORMATS,
        f"--figure {options.figure} has no known format. End its name with one of: {', '.join(_FIGURE_FORMATS)}.",
    )
    folder = options.sweep.expanduser()
    runs = read_runs(folder)
    settings = pool(runs)
    if settings:
        print(settings_table(settings).as_text(), "", *notes(settings), "", sep="\n", flush=True)
    if (left_out := left_out_table(runs, settings)).rows:
        print("Left out of the means:", left_out.as_text(), "", sep="\n", flush=True)

    # Imported late, so that the table does not wait for matplotlib.
    from moe.report.figures import overview_figure
    from moe.report.page import render_page

    page = render_page("/".join(folder.resolve().parts[1:][-3:]), runs, settings)
    _write("--out", options.out or folder / "report.html", folder, lambda path: path.write_text(page, encoding="utf-8"))
    if options.figure is not None:
        require(settings, f"--figure has nothing to draw: no run under {folder} began to train. See the errors above.")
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
