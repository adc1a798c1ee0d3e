"""Curves over the steps, and loss against balance. A setting has one colour, dash and number in all of them."""

import textwrap
from collections.abc import Callable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter
from matplotlib.typing import LineStyleType

from moe.report.noise import estimate
from moe.report.runs import LOSS, STEP_VIOLATION, VAL_VIOLATION, StoredLoad, printable
from moe.report.settings import Setting, all_dense, violation_metric
from moe.runs.heat_map import load_figure

# All dark enough to carry a white number. The first five stay apart for colour-blind readers.
_COLOURS = (
    "#0072b2",
    "#d55e00",
    "#008a66",
    "#b5589a",
    "#b88600",
    "#4d4d4d",
    "#6a4fc9",
    "#8c564b",
    "#1b9aaa",
    "#c2185b",
)
# Dots are kept for runs that did not finish.
_DASHES: tuple[LineStyleType, ...] = ("solid", "dashed", "dashdot", (0, (5, 1, 1, 1, 1, 1)))
_LOSS_CURVES = {"train/loss": "Training loss", LOSS: "Validation loss"}
_CURVES = _LOSS_CURVES | {
    "train/aux_loss": "Aux loss at each run's scope (1 is balanced)",
    STEP_VIOLATION: "Violation of a step's batch",
}
_MOST_POINTS = 250
_MOST_BANDS = 10


def colour(number: int) -> str:
    return _COLOURS[(number - 1) % len(_COLOURS)]


def curves_of(settings: Sequence[Setting]) -> dict[str, str]:
    """The metrics that get a plot, with their titles."""
    return _LOSS_CURVES if all_dense(settings) else _CURVES


def overview_figure(settings: Sequence[Setting]) -> Figure:
    """Panels over one legend: loss, violation, and loss against balance. Dense models have only their losses."""
    labels = [textwrap.fill(f"{each.number}: {each.label}", 130) for each in settings]
    columns = max(1, min(len(labels), 150 // (max(map(len, labels)) + 8)))
    legend_lines = sum(label.count("\n") + 1 for label in labels) / columns
    figure = Figure(figsize=(13, 3.9 + 0.22 * legend_lines), dpi=150, layout="constrained")
    panels = figure.subplots(1, 2 if all_dense(settings) else 3, gridspec_kw={"wspace": 0.06})
    _draw_curves(panels[0], settings, "train/loss")
    if all_dense(settings):
        _draw_curves(panels[1], settings, LOSS)
    else:
        _draw_curves(panels[1], settings, STEP_VIOLATION)  # unlike the aux loss, it means the same at every scope
        _draw_trade_off(panels[2], settings)
    handles = [Line2D([], [], color=colour(each.number), linestyle=_dash(each), linewidth=2) for each in settings]
    # The number in front also keeps matplotlib from hiding a label that starts with an underscore.
    legend = figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def curve_figure(settings: Sequence[Setting], metric: str) -> Figure:
    return _panel(lambda axes: _draw_curves(axes, settings, metric), 3.3)


def trade_off_figure(settings: Sequence[Setting]) -> Figure:
    return _panel(lambda axes: _draw_trade_off(axes, settings), 3.9)


def source_figure(load: StoredLoad, at: int) -> Figure:
    """The heat map of the layer at index `at`, with a row for each source."""
    rows = range(len(load.sources))
    figure = load_figure(rows, [counts[at] for counts in load.sources.values()])
    figure.set_figheight(max(figure.get_figheight(), 1 + 0.16 * len(rows)))
    axes = figure.axes[0]
    axes.set_yticks(rows, [printable(name)[:24] for name in load.sources], parse_math=False)
    axes.set_ylabel("")
    axes.set_title(f"Layer {load.layers[at]}; black is unused", loc="left", fontsize=10)
    return figure


def _panel(draw: Callable[[Axes], None], height: float) -> Figure:
    figure = Figure(figsize=(5.6, height), layout="constrained")
    draw(figure.subplots())
    return figure


def _draw_curves(axes: Axes, settings: Sequence[Setting], metric: str) -> None:
    """The mean over each setting's finished runs, in a band from the lowest to the highest. Other runs are dotted."""
    _dress(axes, _CURVES[metric], "step", "nats per token" if metric.endswith("/loss") else "")
    axes.xaxis.set_major_locator(MaxNLocator(7, integer=True, steps=[1, 2, 5, 10]))
    counted: list[np.ndarray] = []
    strays: list[np.ndarray] = []
    for setting in settings:
        tint = colour(setting.number)
        curves = [(run.finished, curve) for run in setting.runs if (curve := run.curve(metric))]
        for steps, (values,) in (_align([curve]) for finished, curve in curves if not finished):
            axes.plot(steps, values, color=tint, linestyle="dotted", linewidth=1, marker=_marker(steps))
            strays.append(values)
        if pooled := [curve for finished, curve in curves if finished]:
            steps, values = _align(pooled)
            axes.plot(steps, values.mean(0), color=tint, linestyle=_dash(setting), linewidth=1.4, marker=_marker(steps))
            if len(settings) <= _MOST_BANDS:
                axes.fill_between(steps, values.min(0), values.max(0), color=tint, alpha=0.15, linewidth=0)
            counted.extend(each for each in values if len(each))
    axes.set_xlim(0, 1.03 * max(axes.dataLim.x1, 1))
    if not counted + strays:
        _say(axes, "Nothing logged yet")
    elif metric.endswith("/loss"):
        # The first steps' fall, or a run that blew up, would flatten the differences that the plot is for.
        low = min(map(np.min, counted + strays))
        high = max(values[len(values) // 10 :].max() for values in counted or strays)
        if high > low:
            axes.set_ylim(low - 0.05 * (high - low), high + 0.05 * (high - low))


def _align(curves: Sequence[dict[int, float]]) -> tuple[np.ndarray, np.ndarray]:
    """The steps that all have [N], and the values there [runs, N]. A long curve is averaged over stretches of steps."""
    steps = sorted(set.intersection(*map(set, curves)))
    table = np.array([steps, *([curve[step] for step in steps] for curve in curves)], dtype=float)
    if len(steps) > _MOST_POINTS:
        table = np.stack([part.mean(1) for part in np.array_split(table, _MOST_POINTS, axis=1)], 1)
    return table[0], table[1:]


def _draw_trade_off(axes: Axes, settings: Sequence[Setting]) -> None:
    """Each seed as a dot, and each setting as its number at the mean, with a standard deviation to either side."""
    metric = violation_metric(settings)
    where = "validation text" if metric == VAL_VIOLATION else "last batch"
    _dress(axes, "Loss against balance", f"max violation on the {where} (0 is even)", "validation loss")
    centres = []
    for setting in settings:
        violations, losses = setting.by_seed(metric), setting.by_seed(LOSS)
        if setting.dense and losses:
            _draw_level(axes, setting)
        if not violations:
            continue
        xs, ys, tint = list(violations.values()), [losses[seed] for seed in violations], colour(setting.number)
        x, y = estimate(xs), estimate(ys)
        axes.scatter(xs, ys, 14, tint, alpha=0.45, linewidths=0)
        axes.errorbar(x.mean, y.mean, y.deviation, x.deviation, color=tint, linewidth=1)
        # One layer a setting, so that where two overlap the upper hides the lower's number too.
        layer = 3 + setting.number
        axes.scatter(x.mean, y.mean, 190, tint, edgecolors="white", linewidths=0.8, zorder=layer)
        number = str(setting.number)
        axes.text(
            x.mean,
            y.mean,
            number,
            color="white",
            size=8,
            weight="bold",
            ha="center",
            va="center_baseline",
            zorder=layer,
        )
        centres.append(x.mean)
    axes.margins(0.1)
    if not axes.has_data():
        _say(axes, "No finished run yet")
    elif (
        centres and max(centres) > 8 * min(centres) > 0
    ):  # a collapsed run would squeeze the balanced ones into a corner
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if max(centres) < 300 * min(centres) else (1,)))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())


def _draw_level(axes: Axes, setting: Setting) -> None:
    """A dense model has no place along the violation, so its loss is a line across."""
    loss, tint = estimate(setting.by_seed(LOSS).values()), colour(setting.number)
    axes.axhline(loss.mean, color=tint, linewidth=1)
    if loss.deviation:
        axes.axhspan(loss.mean - loss.deviation, loss.mean + loss.deviation, color=tint, alpha=0.12, linewidth=0)
    axes.text(
        0.99,
        loss.mean,
        f"{setting.number}: dense",
        transform=axes.get_yaxis_transform(),
        color="white",
        size=8,
        weight="bold",
        ha="right",
        va="center_baseline",
        bbox={"boxstyle": "round", "facecolor": tint, "linewidth": 0},
    )


def _dress(axes: Axes, title: str, x: str, y: str) -> None:
    axes.set_title(title, loc="left", size=11, weight="bold")
    axes.set(xlabel=x, ylabel=y, axisbelow=True)
    axes.ticklabel_format(useOffset=False)
    axes.tick_params(which="both", length=0, labelsize=9, labelcolor="#444444")
    axes.grid(color="#e8e8e8")
    axes.spines[:].set_visible(False)


def _say(axes: Axes, text: str) -> None:
    axes.set(xticks=[], yticks=[])
    axes.text(0.5, 0.5, text, transform=axes.transAxes, ha="center", color="#666666")


def _dash(setting: Setting) -> LineStyleType:
    return _DASHES[(setting.number - 1) // len(_COLOURS) % len(_DASHES)]


def _marker(steps: np.ndarray) -> str:
    """A line through one point draws nothing, and one through a few should show where they are."""
    return "." if len(steps) <= 12 else ""
