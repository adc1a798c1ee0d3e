"""The order of the settings, the one that the others are compared with, and their gaps to it."""

import contextlib
import json
import math
import re
import statistics
from collections.abc import Sequence
from pathlib import Path

from moe.errors import require
from moe.report.noise import Difference, paired_difference
from moe.report.runs import LOSS, printable
from moe.report.settings import Setting, violation_metric

_MOST_LISTED = 12


class Comparison:
    def __init__(self, settings: Sequence[Setting], baseline: Setting | None = None) -> None:
        self.settings, self.baseline = settings, baseline
        self.violation = violation_metric(settings)
        # Of the settings that have a finished run.
        self.seed_sets = [seeds for each in settings if (seeds := frozenset(each.by_seed(LOSS)))]
        shared = frozenset.intersection(*self.seed_sets or [frozenset()])

        def loss(setting: Setting) -> float:
            losses = [value for seed, value in setting.by_seed(LOSS).items() if seed in shared or not shared]
            return statistics.mean(losses or [math.inf])

        self.ranked = sorted(settings, key=loss)

    def reference(self, metric: str) -> Setting | None:
        """The baseline, or else the best by loss of those that have the metric. A dense model has no violation."""
        return next((each for each in (self.baseline, *self.ranked) if each and each.by_seed(metric)), None)

    def gap(self, setting: Setting, metric: str) -> Difference | None:
        reference, values = self.reference(metric), setting.by_seed(metric)
        if reference is None or reference is setting or not values:
            return None
        return paired_difference(values, reference.by_seed(metric))


def find_baseline(settings: Sequence[Setting], words: Sequence[str]) -> Setting:
    """The one setting that all `words` fit. Each is its number, one or more KEY=VALUE, or a folder of its runs."""
    named = f"--baseline {' '.join(words)}"
    require(settings, f"{named} fits no setting, since no run began to train.")
    found = [each for each in settings if all(_fits(each, printable(word)) for word in words)]
    listed = [f"{each.number}: {each.label}" for each in found or settings]
    if len(listed) > _MOST_LISTED:
        listed[_MOST_LISTED:] = [f"and {len(listed) - _MOST_LISTED} more, which the table without --baseline shows"]
    count = f"{len(found)} settings" if found else "no setting"
    require(
        len(found) == 1,
        "\n  ".join([f"{named} fits {count}. Give the number of one of these, or its keys in quotes:", *listed]),
    )
    require(
        found[0].by_seed(LOSS),
        f"{named} has no finished run. Wait for one, or choose another setting; the table without --baseline has all.",
    )
    return found[0]


def _fits(setting: Setting, word: str) -> bool:
    if re.fullmatch(r"#?\d+", word):  # and not the folder of that name, since Hydra numbers runs and not settings
        return word.removeprefix("#") == str(setting.number)
    folder = Path(word).resolve()
    if any(Path(run.name).is_relative_to(word) or run.path.resolve().is_relative_to(folder) for run in setting.runs):
        return True
    parts = (part.partition("=") for part in re.split(r" +(?=\+*[\w./@]+=)", word.strip()))
    return word == setting.label or all(
        equals and _has(setting, key.lstrip("+"), value) for key, equals, value in parts
    )


def _has(setting: Setting, key: str, value: str) -> bool:
    """As the table shows it, as it was typed, or as it was resolved."""
    typed = (printable(run.typed[key]) for run in setting.runs if key in run.typed)
    if value in (setting.keys.get(key), setting.config.get(key), *typed):
        return True
    with contextlib.suppress(ValueError, KeyError, RecursionError):  # 1e-2 is 0.01, and True is true
        return json.loads(value.lower()) == setting.runs[0].config[key]
    return False
