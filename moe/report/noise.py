"""What the seeds say of a number's noise, and of a difference between two settings."""

import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

BySeed = dict[Any, float]


class Estimate(NamedTuple):
    mean: float
    deviation: float | None  # the sample standard deviation; one seed has none


class Difference(NamedTuple):
    mean: float
    margin: float | None  # half the 95% interval; it takes two seeds that both settings ran

    @property
    def interval(self) -> tuple[float, float] | None:
        return None if self.margin is None else (self.mean - self.margin, self.mean + self.margin)

    @property
    def is_beyond_noise(self) -> bool:
        return self.margin is not None and abs(self.mean) > self.margin

    @property
    def verdict(self) -> str:
        return "noise unknown" if self.margin is None else "beyond noise" if self.is_beyond_noise else "within noise"


def estimate(values: Collection[float]) -> Estimate:
    return Estimate(statistics.mean(values), statistics.stdev(values) if len(values) > 1 else None)


def gaps_by_seed(ours: BySeed, theirs: BySeed) -> BySeed:
    """One seed gives two settings the same batches, and the same initial weights where their shapes agree."""
    return {seed: ours[seed] - theirs[seed] for seed in ours if seed in theirs}


def paired_difference(ours: BySeed, theirs: BySeed) -> Difference:
    if gaps := gaps_by_seed(ours, theirs):
        return pooled_difference([gaps])
    return Difference(statistics.mean(ours.values()) - statistics.mean(theirs.values()), None)


def pooled_difference(pairs: Sequence[BySeed]) -> Difference:
    """The mean over pairs of settings of each pair's mean gap, so that no pair weighs more for having more seeds.

    A seed's luck recurs in every pair, so the seed is the unit of noise, and its residuals are summed before they are
    squared. Where all pairs have the same seeds, this is the paired t-interval of each seed's mean gap. Elsewhere the
    pair with the fewest seeds gives the degrees of freedom: with more, the interval is too short if that pair is noisy.
    """
    means = [statistics.mean(gaps.values()) for gaps in pairs]
    if not (freedom := min(map(len, pairs)) - 1):
        return Difference(statistics.mean(means), None)
    residuals: BySeed = defaultdict(float)
    for gaps, mean in zip(pairs, means, strict=True):
        for seed, gap in gaps.items():
            residuals[seed] += (gap - mean) / math.sqrt(len(gaps) * (len(gaps) - 1))
    return Difference(statistics.mean(means), _student_t(freedom) * math.hypot(*residuals.values()) / len(pairs))


@functools.cache
def _student_t(freedom: int) -> float:
    """Its 97.5% quantile. With t = sqrt(freedom) tan(angle), the angle's density is a power of its cosine."""
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))
