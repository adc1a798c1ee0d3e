"""The sweep's numbers as cells of text, which the terminal and the page share."""

import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from moe.report.comparison import Comparison
from moe.report.effects import Effect
from moe.report.noise import Difference, estimate
from moe.report.runs import LOSS, SPEED, STEP_VIOLATION, VAL_VIOLATION, Run, printable
from moe.report.settings import TOKENS, Setting, all_dense, differing_keys

# The heading and the format of each metric.
_COLUMNS = {
    LOSS: ("val loss", ".4f"),
    VAL_VIOLATION: ("val violation", ".2f"),
    STEP_VIOLATION: ("step violation", ".2f"),
    SPEED: ("tokens/s", ",.0f"),
}
_VALIDATION_KEYS = tuple(
    f"data.{key}"
    for key in (
        "path",
        "val_path",
        "mix",
        "format",
        "tokenizer",
        "text_field",
        "val_fraction",
        "max_val_tokens",
        "document_mask",
    )
)
_NOTHING = "-"
INTERVALS = ("95% interval", "its 95% interval")  # the headings for the loss and the violation


@dataclass
class Table:
    header: list[str]
    rows: list[list[str]]
    numeric: int = 0  # the last so many columns hold numbers

    def as_text(self) -> str:
        lines = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * width for width in widths])
        aligns = "<" * (len(widths) - self.numeric) + ">" * self.numeric
        return "\n".join("  ".join(map("{:{}{}}".format, line, aligns, widths)).rstrip() for line in lines)


def settings_table(comparison: Comparison, intervals: bool = False) -> Table:
    """One row a setting, the lowest loss first. Each row starts with the setting's number."""
    ranked, compared = comparison.ranked, _compared(comparison) if len(comparison.ranked) > 1 else {}
    columns: dict[str, list[str]] = {}
    for metric in _metrics(ranked):
        columns[_COLUMNS[metric][0]] = [_spread(each, metric) for each in ranked]
        if metric in compared:
            columns |= _gap_columns(comparison, metric, compared[metric], intervals)
    rows = [
        [str(each.number), *each.keys.values(), _seeds(each), *cells]
        for each, *cells in zip(ranked, *columns.values(), strict=True)
    ]
    return Table(["#", *ranked[0].keys, "seeds", *columns], rows, len(columns))


def effects_table(comparison: Comparison, effects: Sequence[Effect], intervals: bool = False) -> Table:
    """One row for each value of a swept key but the one that it is compared with."""
    columns: dict[str, list[str]] = {}
    for metric, interval in _compared(comparison).items():
        columns[_COLUMNS[metric][0]] = [_effect(each, metric) for each in effects]
        if intervals:
            columns[interval] = [_interval(each.pooled(metric), metric) for each in effects]
    rows = [
        [
            each.key,
            *(_NOTHING if value is None else value for value in (each.value, each.against)),
            *_basis(each),
            *cells,
        ]
        for each, *cells in zip(effects, *columns.values(), strict=True)
    ]
    return Table(["key", "value", "against", "pairs", "seeds", *columns], rows, len(columns))


def left_out_table(runs: Sequence[Run], settings: Sequence[Setting]) -> Table:
    """The runs that enter no mean."""
    labels = {id(run): each.label for each in settings if each.keys for run in each.runs}
    rows = [
        [run.name, labels.get(id(run), _NOTHING), _seed(run), run.state, _gist(run.reason)]
        for run in runs
        if not run.finished
    ]
    return Table(["folder", "setting", "seed", "state", "why"], rows)


def runs_table(settings: Sequence[Setting]) -> Table:
    """The finished runs one by one."""
    columns = {metric: _COLUMNS[metric] for metric in _metrics(settings)}
    rows = [
        [str(each.number), *each.keys.values(), _seed(run), run.name]
        + [_number(run.result(metric), form) for metric, (_, form) in columns.items()]
        for each in settings
        for run in each.runs
        if run.finished
    ]
    return Table(
        ["#", *settings[0].keys, "seed", "folder", *(name for name, _ in columns.values())], rows, len(columns)
    )


def configs_table(settings: Sequence[Setting]) -> Table:
    """Every resolved key that differs, typed or not."""
    keys = differing_keys(settings)
    return Table(
        ["#", *keys], [[str(each.number), *(each.config.get(key, _NOTHING) for key in keys)] for each in settings]
    )


def notes(comparison: Comparison) -> list[str]:
    """How to read `settings_table`."""
    settings, baseline = comparison.settings, comparison.baseline
    lines = ["Mean ± standard deviation over seeds."]
    if not all_dense(settings):
        lines[0] += (
            " Violation is max load / mean load - 1, on the validation text (val) and on the last step's batch (step)."
        )
    if len(settings) > 1:
        lines.append("A gap is within noise if its 95% interval, paired by seed, includes 0.")
    if baseline is not None:
        lines.append(f"The baseline is #{baseline.number}: {baseline.label}.")
    if not all_dense(settings) and (dense := [f"#{each.number}" for each in settings if each.dense]):
        lines.append(f"Dense, and so without a violation: {', '.join(dense)}.")
    if len(set(comparison.seed_sets)) > 1:
        lines.append(
            "The settings finished different seeds. They are ranked and compared on the seeds that they share, and by "
            "their means only where they share none."
        )
    if any(len({each.config.get(TOKENS) for each in group} - {None}) > 1 for group in _by_source(settings)):
        lines.append(f"The same data keys gave other tokens in some runs, since a file changed. See {TOKENS}.")
    if unlike := [key for key in differing_keys(settings) if key.startswith(_VALIDATION_KEYS)]:
        lines.append(f"The settings differ in {', '.join(unlike)}, so their losses may not be comparable.")
    if resumed := sum(run.config.get("resume") is not None for each in settings for run in each.runs):
        lines.append(f"{resumed} run(s) resumed a checkpoint, whose steps may have had other balance or optim keys.")
    return lines


def effect_notes(comparison: Comparison, effects: Sequence[Effect]) -> list[str]:
    """How to read `effects_table`."""
    lines = ["An effect is the mean gap over the pairs of settings that differ in that key alone."]
    if any(each.unpaired for each in effects):
        lines.append(
            "Some settings have no such partner with a finished seed in common. An effect holds only for the pairs "
            "that it has, and without any the runs cannot tell it from the other keys' effects."
        )
    if any(len(gaps) == 1 for each in effects for gaps in each.gaps(LOSS)):
        lines.append("An effect's noise is unknown until each of its pairs has two seeds in common.")
    for effect in effects:
        named = f"{effect.key}={effect.value}"
        if riders := dict.fromkeys(effect.riders()):
            lines.append(f"The effect of {named} includes that of {', '.join(riders)}, which changed with it.")
        lines += [
            f"{named} raises the {_COLUMNS[metric][0]} in some pairs and lowers it in others, both beyond noise."
            for metric in _compared(comparison)
            if effect.changes_sign(metric)
        ]
    return lines


def _metrics(settings: Sequence[Setting]) -> list[str]:
    return [LOSS, SPEED] if all_dense(settings) else list(_COLUMNS)


def _compared(comparison: Comparison) -> dict[str, str]:
    """The metrics that get gaps, with the headings of their intervals."""
    has_violations = sum(bool(each.by_seed(comparison.violation)) for each in comparison.settings) > 1
    return {LOSS: INTERVALS[0]} | ({comparison.violation: INTERVALS[1]} if has_violations else {})


def _by_source(settings: Sequence[Setting]) -> list[list[Setting]]:
    groups: dict[frozenset[tuple[str, str]], list[Setting]] = {}
    for each in settings:
        data = frozenset(item for item in each.config.items() if item[0].startswith("data.") and item[0] != TOKENS)
        groups.setdefault(data, []).append(each)
    return list(groups.values())


def _seeds(setting: Setting) -> str:
    others = Counter(run.state for run in setting.runs if not run.finished)
    left_out = ", ".join(f"{count} {state}" for state, count in others.items())
    return str(len(setting.by_seed(LOSS))) + (f" ({left_out})" if others else "")


def _seed(run: Run) -> str:
    return printable(str(run.config.get("seed", _NOTHING)))


def _number(value: float | None, form: str) -> str:
    return _NOTHING if value is None else format(value, form if abs(value) < 1e9 else ".2e")


def _spread(setting: Setting, metric: str) -> str:
    values = setting.by_seed(metric).values()
    if not values:
        return _NOTHING
    cell = " ± ".join(_number(each, _COLUMNS[metric][1]) for each in estimate(values) if each is not None)
    return cell if len(values) == len(setting.by_seed(LOSS)) else f"{cell} (of {len(values)})"


def _gap_columns(comparison: Comparison, metric: str, interval: str, intervals: bool) -> dict[str, list[str]]:
    reference = comparison.reference(metric)
    if metric != LOSS and reference is not None:
        heading, itself = (
            f"violation vs #{reference.number}",
            "baseline" if reference is comparison.baseline else "reference",
        )
    elif comparison.baseline is not None:
        heading, itself = f"loss vs #{comparison.baseline.number}", "baseline"
    else:
        heading, itself = "above the lowest", "lowest"
    gaps = [(each, comparison.gap(each, metric)) for each in comparison.ranked]
    columns = {heading: [itself if each is reference else _gap(gap, metric) for each, gap in gaps]}
    return columns | ({interval: [_interval(gap, metric) for _, gap in gaps]} if intervals else {})


def _gap(gap: Difference | None, metric: str) -> str:
    return _NOTHING if gap is None else f"{_number(gap.mean, '+' + _COLUMNS[metric][1])} {gap.verdict}"


def _interval(gap: Difference | None, metric: str) -> str:
    if gap is None or gap.interval is None:
        return _NOTHING
    return " to ".join(_number(end, "+" + _COLUMNS[metric][1]) for end in gap.interval)


def _effect(effect: Effect, metric: str) -> str:
    if not effect.pairs:
        return "cannot tell"
    cell, count = _gap(effect.pooled(metric), metric), len(effect.gaps(metric))
    return cell if count in (0, len(effect.pairs)) else f"{cell} (of {count})"


def _basis(effect: Effect) -> tuple[str, str]:
    """How many pairs it rests on, and how many seeds those have."""
    counts = [len(gaps) for gaps in effect.gaps(LOSS)]
    seeds = " to ".join(map(str, sorted({min(counts), max(counts)}))) if counts else _NOTHING
    return str(len(counts)) + (f" ({effect.unpaired} unpaired)" if effect.unpaired else ""), seeds


def _gist(reason: str) -> str:
    """A traceback ends with its message, and our own errors start with theirs."""
    lines = reason.splitlines() or [_NOTHING]
    line = lines[-1] if "Traceback (most recent call last)" in reason else lines[0]
    return textwrap.shorten(printable(line), 160, placeholder=" ...")
