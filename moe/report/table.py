"""The sweep's numbers as cells of text, which the terminal and the page share."""

import math
import statistics
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from moe.report.noise import estimate, paired_difference
from moe.report.runs import Run, printable
from moe.report.settings import TOKENS, Setting, differing_keys

# The heading and the format of each metric after the loss.
_COLUMNS = {
    "val/max_violation": ("val violation", ".2f"),
    "moe/max_violation": ("step violation", ".2f"),
    "perf/tokens_per_s": ("tokens/s", ",.0f"),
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


def settings_table(settings: Sequence[Setting], intervals: bool = False) -> Table:
    """One row a setting, the lowest loss first. Each row starts with the setting's number."""
    shared = set.intersection(*_seed_sets(settings) or [set()])

    def loss(setting: Setting) -> float:
        losses = [value for seed, value in setting.by_seed("val/loss").items() if seed in shared or not shared]
        return statistics.mean(losses or [math.inf])

    ranked = sorted(settings, key=loss)
    columns = {"val loss": [_spread(each, "val/loss", ".4f") for each in ranked]}
    if len(ranked) > 1:
        gaps, ranges = zip(*(_above(each, ranked[0]) for each in ranked), strict=True)
        columns |= {"above the lowest": list(gaps)} | ({"95% interval": list(ranges)} if intervals else {})
    columns |= {name: [_spread(each, metric, form) for each in ranked] for metric, (name, form) in _COLUMNS.items()}
    rows = [
        [str(each.number), *each.keys.values(), _seeds(each), *cells]
        for each, *cells in zip(ranked, *columns.values(), strict=True)
    ]
    return Table(["#", *settings[0].keys, "seeds", *columns], rows, len(columns))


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
    columns = {"val/loss": ("val loss", ".4f"), **_COLUMNS}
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


def notes(settings: Sequence[Setting]) -> list[str]:
    """How to read `settings_table`."""
    lines = [
        "Mean ± standard deviation over seeds. Violation is max load / mean load - 1, on the validation text (val) "
        "and on the last step's batch (step)."
    ]
    if len(settings) > 1:
        lines.append("A gap in loss is within noise if its 95% interval, paired by seed, includes 0.")
    if len({frozenset(seeds) for seeds in _seed_sets(settings)}) > 1:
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


def _by_source(settings: Sequence[Setting]) -> list[list[Setting]]:
    groups: dict[frozenset[tuple[str, str]], list[Setting]] = {}
    for each in settings:
        data = frozenset(item for item in each.config.items() if item[0].startswith("data.") and item[0] != TOKENS)
        groups.setdefault(data, []).append(each)
    return list(groups.values())


def _seed_sets(settings: Sequence[Setting]) -> list[set[object]]:
    """Of the settings that have a finished run."""
    return [seeds for each in settings if (seeds := set[object](each.by_seed("val/loss")))]


def _seeds(setting: Setting) -> str:
    others = Counter(run.state for run in setting.runs if not run.finished)
    left_out = ", ".join(f"{count} {state}" for state, count in others.items())
    return str(len(setting.by_seed("val/loss"))) + (f" ({left_out})" if others else "")


def _seed(run: Run) -> str:
    return printable(str(run.config.get("seed", _NOTHING)))


def _number(value: float | None, form: str) -> str:
    return _NOTHING if value is None else format(value, form if abs(value) < 1e9 else ".2e")


def _spread(setting: Setting, metric: str, form: str) -> str:
    values = setting.by_seed(metric).values()
    if not values:
        return _NOTHING
    cell = " ± ".join(_number(each, form) for each in estimate(values) if each is not None)
    return cell if len(values) == len(setting.by_seed("val/loss")) else f"{cell} (of {len(values)})"


def _above(setting: Setting, lowest: Setting) -> tuple[str, str]:
    """The gap in loss with its verdict, and its interval."""
    if not (losses := setting.by_seed("val/loss")):
        return _NOTHING, _NOTHING
    if setting is lowest:
        return "lowest", _NOTHING
    gap = paired_difference(losses, lowest.by_seed("val/loss"))
    ends = [] if gap.margin is None else [gap.mean - gap.margin, gap.mean + gap.margin]
    return f"{_number(gap.mean, '+.4f')} {gap.verdict}", " to ".join(_number(end, "+.4f") for end in ends) or _NOTHING


def _gist(reason: str) -> str:
    """A traceback ends with its message, and our own errors start with theirs."""
    lines = reason.splitlines() or [_NOTHING]
    line = lines[-1] if "Traceback (most recent call last)" in reason else lines[0]
    return textwrap.shorten(printable(line), 160, placeholder=" ...")
