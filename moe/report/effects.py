"""What each swept key does, from the pairs of settings that differ in that key alone."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from moe.report.noise import BySeed, Difference, gaps_by_seed, pooled_difference
from moe.report.runs import LOSS
from moe.report.settings import TOKENS, Setting, differing_keys
from moe.runs.stored_config import is_among

Pair = tuple[Setting, Setting]  # with the value, and with the one that it is compared with

_ROUTING = ("balance", "router")  # what a dense model does not read


@dataclass
class Effect:
    """Of one value of a key, against another. A key that forms no pair at all has one, without values."""

    key: str
    value: str | None
    against: str | None
    pairs: list[Pair]
    unpaired: int  # how many settings have either value, and no partner with a finished seed in common

    def gaps(self, metric: str) -> list[BySeed]:
        return [gaps for pair in self.pairs if (gaps := _gaps(pair, metric))]

    def pooled(self, metric: str) -> Difference | None:
        return pooled_difference(gaps) if (gaps := self.gaps(metric)) else None

    def changes_sign(self, metric: str) -> bool:
        """Beyond noise in both directions, which the mean would hide."""
        alone = (pooled_difference([gaps]) for gaps in self.gaps(metric))
        return len({each.mean > 0 for each in alone if each.is_beyond_noise}) > 1

    def riders(self) -> list[str]:
        """The resolved keys that differ within a pair as well. Those of a group are what the group means."""
        pairs = (pair for pair in self.pairs if self.key in pair[0].config and pair[0].dense == pair[1].dense)
        return [key for pair in pairs for key in differing_keys(pair) if key not in (self.key, TOKENS)]


def effects(settings: Sequence[Setting], baseline: Setting | None = None) -> list[Effect]:
    """Empty for a sweep of one key, whose table says it all."""
    keys = settings[0].keys if settings else {}
    return [effect for key in keys for effect in _effects_of(key, settings, baseline)] if len(keys) > 1 else []


def _effects_of(key: str, settings: Sequence[Setting], baseline: Setting | None) -> Iterator[Effect]:
    """Against the baseline's value, or else the sweep's first, unless that forms no pair."""
    by_value = defaultdict(list)
    for each in settings:
        if _reads(each, key):
            by_value[_value(each, key)].append(each)
    groups = sorted(by_value.values(), key=lambda group: not any(each is baseline for each in group))
    for theirs in groups:
        found = [_effect(key, ours, theirs) for ours in groups if ours is not theirs]
        if any(each.pairs for each in found):
            yield from found
            return
    if len(groups) > 1:
        yield Effect(key, None, None, [], sum(map(len, groups)))


def _effect(key: str, ours: list[Setting], theirs: list[Setting]) -> Effect:
    exact: list[Pair] = []
    loose: list[Pair] = []
    for a, b in itertools.product(ours, theirs):
        others = [other for other in a.keys if other != key and _value(a, other) != _value(b, other)]
        if all(_follows(other, key, (a, b)) for other in others):
            (loose if others else exact).append((a, b))
    taken = _numbers(exact)
    pairs = [pair for pair in (*exact, *(each for each in loose if not taken & _numbers([each]))) if _gaps(pair, LOSS)]
    return Effect(key, ours[0].keys[key], theirs[0].keys[key], pairs, len(ours) + len(theirs) - len(_numbers(pairs)))


def _follows(other: str, key: str, pair: Pair) -> bool:
    """Whether a difference in `other` is part of that in `key`, as an untyped balance.aux_coeff is of balance."""
    is_typed = any(other in run.typed for each in pair for run in each.runs)
    return (other.startswith(f"{key}.") and not is_typed) or not all(_reads(each, other) for each in pair)


def _reads(setting: Setting, key: str) -> bool:
    return not (is_among(key, _ROUTING) and setting.dense)


def _value(setting: Setting, key: str) -> str:
    """Resolved where it can be, since 0.01 may have been typed as 1e-2."""
    return setting.config.get(key, setting.keys[key])


def _gaps(pair: Pair, metric: str) -> BySeed:
    return gaps_by_seed(pair[0].by_seed(metric), pair[1].by_seed(metric))


def _numbers(pairs: Sequence[Pair]) -> set[int]:
    return {each.number for pair in pairs for each in pair}
