"""The report as one HTML file, which has no scripts and fetches nothing."""

import base64
import io
import itertools
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from importlib.resources import files

from matplotlib.figure import Figure

from moe.report.comparison import Comparison
from moe.report.effects import Effect
from moe.report.figures import colour, curve_figure, curves_of, source_figure, trade_off_figure
from moe.report.runs import Run, StoredLoad, printable
from moe.report.settings import Setting, all_dense
from moe.report.table import (
    INTERVALS,
    Table,
    configs_table,
    effect_notes,
    effects_table,
    left_out_table,
    notes,
    runs_table,
    settings_table,
)
from moe.runs.heat_map import load_figure


def render_page(title: str, runs: Sequence[Run], comparison: Comparison, effects: Sequence[Effect]) -> str:
    settings = comparison.settings
    parts = [f"<p>Settings: {len(settings)}. Finished runs: {sum(run.finished for run in runs)} of {len(runs)}.</p>"]
    if settings:
        parts += [html_table(settings_table(comparison, intervals=True)), _paragraph(notes(comparison))]
    if effects:
        table = effects_table(comparison, effects, intervals=True)
        parts += ["<h2>The effect of each key</h2>", html_table(table), _paragraph(effect_notes(comparison, effects))]
    parts += _left_out(runs, settings)
    if settings:
        parts += [*_plots(settings), *_heat_maps(settings), *_sources(settings), *_details(settings)]
    return html_page(title, parts)


def html_page(title: str, parts: Sequence[str], style: str = "") -> str:
    """`style` is added to that of page.css."""
    title = escape(printable(title))
    head = [
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{title}</title>",
        f"<style>\n{files('moe.report').joinpath('page.css').read_text(encoding='utf-8')}{style}</style>",
        f"</head>\n<body>\n<h1>{title}</h1>",
    ]
    return "\n".join([*head, *parts, "</body>\n</html>\n"])


def _left_out(runs: Sequence[Run], settings: Sequence[Setting]) -> Iterator[str]:
    if (table := left_out_table(runs, settings)).rows:
        yield "<h2>Left out of the means</h2>" + html_table(table)
    for run in runs:
        if run.state == "failed":
            yield _folded(f"The error of {run.name}", f"<pre>{escape(run.reason)}</pre>")


def _plots(settings: Sequence[Setting]) -> Iterator[str]:
    entries = "".join(f"<li>{_chip(each.number)}{escape(each.label)}</li>" for each in settings)
    legend = f'<ul class="legend">{entries}</ul>'
    if not all_dense(settings):
        level = " A dense model is a line across." if any(each.dense for each in settings) else ""
        yield "<h2>What balance costs</h2>"
        yield _grid(
            [
                _image(trade_off_figure(settings), "Validation loss against maximum violation"),
                '<div class="beside"><p>Lower left is better. A number marks a mean, its bars reach one standard '
                f"deviation to either side, and the dots are the seeds.{level}</p>{legend}</div>",
            ]
        )
    yield "<h2>Curves</h2>"
    repeats = " Colours repeat after ten settings, with another dash for each ten." if len(settings) > 10 else ""
    yield (
        "<p>A line is the mean over a setting's seeds, and a band spans them. Dotted lines are runs that are left out "
        f"of the means. They, and the first tenth of any run, may lie above a loss plot.{repeats}</p>"
    )
    yield legend + _grid(_image(curve_figure(settings, metric), name) for metric, name in curves_of(settings).items())


def _loads(settings: Sequence[Setting]) -> Iterator[tuple[Setting, Run, StoredLoad]]:
    """One run a setting: expert 3 of one seed has nothing to do with expert 3 of another, so there is no mean."""
    for setting in settings:
        runs = sorted(setting.runs, key=lambda run: not run.finished)
        yield from itertools.islice(((setting, run, run.load) for run in runs if run.load), 1)


def _heat_maps(settings: Sequence[Setting]) -> Iterator[str]:
    if all_dense(settings):
        return
    pictures = []
    for setting, run, load in _loads(settings):
        which = printable(f"seed {run.config.get('seed')}, step {load.step}, {run.state}")
        caption = f"{_chip(setting.number)}<span>{escape(setting.label)} <small>{escape(which)}</small></span>"
        image = _image(load_figure(load.layers, load.counts), f"Load by layer and expert of {setting.label}")
        pictures.append(f"<figure><figcaption>{caption}</figcaption>{image}</figure>")
    yield "<h2>Expert load</h2>"
    if pictures:
        yield "<p>On the validation text, for one run of each setting. Every map has the same scale.</p>"
        yield _grid(pictures)
    else:
        yield "<p>No run has an expert_load.json. A run writes one when it validates.</p>"


def _sources(settings: Sequence[Setting]) -> Iterator[str]:
    if not (mixed := [(setting, run, load) for setting, run, load in _loads(settings) if load.sources]):
        return
    yield (
        "<h2>Expert load by source</h2><p>On each source's validation text, in the first, the middle and the last "
        "layer. An expert that is red for one source and blue for the others has specialised.</p>"
    )
    for setting, run, load in mixed:
        last = next((row for row in run.rows if row["step"] == load.step), {})
        rows = [
            [printable(name), _number(last.get(f"tokens/{name}"), ",.0f"), _number(last.get(f"val_loss/{name}"), ".4f")]
            for name in load.sources
        ]
        yield f"<h3>{_chip(setting.number)} {escape(setting.label)}</h3>"
        yield html_table(Table(["source", "tokens trained on", "val loss"], rows, 2))
        yield _grid(
            _image(source_figure(load, at), f"Load by source and expert in layer {load.layers[at]} of {setting.label}")
            for at in sorted({0, len(load.layers) // 2, len(load.layers) - 1})
        )


def _number(value: object, form: str) -> str:
    return format(value, form) if isinstance(value, int | float) else "-"


def _details(settings: Sequence[Setting]) -> Iterator[str]:
    yield "<h2>Details</h2>"
    yield _folded("Each finished run", html_table(runs_table(settings)))
    if len(settings) > 1:
        yield _folded("Every key that differs, as resolved", html_table(configs_table(settings)))


def html_table(table: Table) -> str:
    """An interval goes beneath its gap, so that a row fits the page."""
    first_number = len(table.header) - table.numeric

    def line(tag: str, cells: Sequence[str]) -> str:
        texts = [f"<span>{escape(cell)}</span>" for cell in cells[:first_number]]
        if tag == "td" and table.header[0] == "#":
            texts[0] = _chip(int(cells[0]))
        stacked: list[str] = []
        for heading, cell in zip(table.header[first_number:], cells[first_number:], strict=True):
            if heading not in INTERVALS:
                stacked.append(escape(cell))
            elif cell != "-":
                stacked[-1] += f"<small>{escape(cell)}</small>"
        numbers = (f'<{tag} class="number">{cell}</{tag}>' for cell in stacked)
        return "".join(["<tr>", *(f"<{tag}>{text}</{tag}>" for text in texts), *numbers, "</tr>\n"])

    head, body = line("th", table.header), "".join(line("td", row) for row in table.rows)
    return f'<div class="scroll"><table><thead>{head}</thead><tbody>{body}</tbody></table></div>'


def _chip(number: int) -> str:
    return f'<span class="chip" style="background: {colour(number)}">{number}</span>'


def _paragraph(sentences: Iterable[str]) -> str:
    return f"<p>{escape(' '.join(sentences))}</p>"


def _folded(summary: str, content: str) -> str:
    return f"<details><summary>{escape(summary)}</summary>{content}</details>"


def _grid(items: Iterable[str]) -> str:
    return f'<div class="grid">{"".join(items)}</div>'


def _image(figure: Figure, description: str) -> str:
    """As an image and not inline, where the ids of several SVGs would collide."""
    figure.savefig(svg := io.BytesIO(), format="svg")
    data = base64.b64encode(svg.getvalue()).decode()
    return f'<img alt="{escape(description)}" src="data:image/svg+xml;base64,{data}">'
