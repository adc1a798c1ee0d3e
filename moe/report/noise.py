"""What the seeds say of a number's noise, and of a difference between two settings."""

import math
import statistics
from collections.abc import Collection
from typing import Any, NamedTuple

# Student's t at 97.5%, by degrees of freedom. Beyond these, the series in `paired_difference` is within 0.005.
_T = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776}


class Estimate(NamedTuple):
    mean: float
    deviation: float | None  # the sample standard deviation; one seed has none


class Difference(NamedTuple):
    mean: float
    margin: float | None  # half the 95% interval; it takes two seeds that both settings ran

    @property
    def verdict(self) -> str:
        if self.margin is None:
            return "noise unknown"
        return "within noise" if abs(self.mean) <= self.margin else "beyond noise"


def estimate(values: Collection[float]) -> Estimate:
    return Estimate(statistics.mean(values), statistics.stdev(values) if len(values) > 1 else None)


def paired_difference(ours: dict[Any, float], theirs: dict[Any, float]) -> Difference:
    """Seed by seed, since one seed gives two settings the same initial weights and batches."""
    gaps = [ours[seed] - theirs[seed] for seed in ours if seed in theirs]
    if not gaps:
        return Difference(statistics.mean(ours.values()) - statistics.mean(theirs.values()), None)
    if len(gaps) == 1:
        return Difference(gaps[0], None)
    freedom = len(gaps) - 1
    t = _T.get(freedom, 1.96 + 2.37 / freedom + 3.4 / freedom**2)
    return Difference(statistics.mean(gaps), t * statistics.stdev(gaps) / math.sqrt(len(gaps)))
