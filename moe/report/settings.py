"""Pooling the runs that differ only by their seed, and naming each pool by what tells it from the others."""

import functools
import json
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from moe.report.runs import LOSS, STEP_VIOLATION, VAL_VIOLATION, Run, printable
from moe.runs.stored_config import BOOKKEEPING, is_among

TOKENS = "data.tokens"  # in a run's config as the report reads it: the fingerprint of what the run read


@dataclass
class Setting:
    number: int  # from 1, in the sweep's order
    runs: list[Run]
    config: dict[str, str]  # resolved, without the bookkeeping
    keys: dict[str, str]  # what tells it apart; every setting has the same keys

    @property
    def label(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.keys.items()) or "all runs"

    @functools.cached_property
    def dense(self) -> bool:
        """Whether its model has no MoE layer, as far as its runs have logged."""
        rows = [row for run in self.runs for row in run.rows]
        return bool(rows) and not any(STEP_VIOLATION in row or VAL_VIOLATION in row for row in rows)

    def by_seed(self, metric: str) -> dict[Any, float]:
        """The finished runs' results. A seed that ran twice counts once, as a repeat says nothing of the noise."""
        results = defaultdict(list)
        for run in self.runs:
            if run.finished and (value := run.result(metric)) is not None:
                results[run.config.get("seed")].append(value)
        return {seed: statistics.mean(values) for seed, values in results.items()}


def pool(runs: Iterable[Run]) -> list[Setting]:
    """A run that died before it wrote its config belongs to no setting."""
    settings: list[Setting] = []
    alike: dict[frozenset[tuple[str, str]], list[Setting]] = defaultdict(list)
    for run in (run for run in runs if run.config):
        config = {printable(key): _show(value) for key, value in run.config.items() if not _is_bookkeeping(key)}
        tokens = config.pop(TOKENS, None)  # unknown for a run of the first release that has no checkpoint left
        group = alike[frozenset(config.items())]
        setting = next((each for each in group if not tokens or each.config.get(TOKENS, tokens) == tokens), None)
        if setting is None:
            settings.append(setting := Setting(len(settings) + 1, [], config, {}))
            group.append(setting)
        setting.runs.append(run)
        setting.config |= {TOKENS: tokens} if tokens else {}

    resolved = differing_keys(settings)
    for key in dict.fromkeys(key for each in settings for run in each.runs for key in run.typed):
        values = [_as_typed(each, key) for each in settings]
        # 0.01 and 1e-2 are typed differently and mean the same.
        only_spelling = key not in resolved and key in settings[0].config
        if len(set(values)) > 1 and not only_spelling and not _is_bookkeeping(key):
            for each, value in zip(settings, values, strict=True):
                each.keys[printable(key)] = value

    # The same words can mean different configs, as when a recipe was edited between two sweeps.
    namesakes = defaultdict(list)
    for each in settings:
        namesakes[each.label].append(each)
    for key in [key for group in namesakes.values() for key in differing_keys(group)]:
        for each in settings:
            each.keys[key] = each.config.get(key, "(absent)")
    return settings


def differing_keys(settings: Sequence[Setting]) -> list[str]:
    """Of the resolved configs."""
    keys = dict.fromkeys(key for each in settings for key in each.config)
    return [key for key in keys if len({each.config.get(key) for each in settings}) > 1]


def all_dense(settings: Sequence[Setting]) -> bool:
    """Of those that have logged a step."""
    return {each.dense for each in settings if any(run.rows for run in each.runs)} == {True}


def violation_metric(settings: Sequence[Setting]) -> str:
    """One measure for all: a batch's violation is larger than the whole text's, so the two cannot be compared."""
    scored = (each for each in settings if each.by_seed(LOSS) and not each.dense)
    return VAL_VIOLATION if all(each.by_seed(VAL_VIOLATION) for each in scored) else STEP_VIOLATION


def _as_typed(setting: Setting, key: str) -> str:
    if setting.config.get(key) in ("true", "false"):  # a sweep hands its jobs Python's spelling
        return setting.config[key]
    spellings = dict.fromkeys(printable(run.typed[key]) for run in setting.runs if key in run.typed)
    return " / ".join(spellings) or setting.config.get(key, "(default)")


def _is_bookkeeping(key: str) -> bool:
    return is_among(key.replace("/", "."), ("seed", *BOOKKEEPING))


def _show(value: Any) -> str:
    return printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
