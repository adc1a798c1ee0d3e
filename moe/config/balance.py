"""What keeps the experts evenly loaded. conf/config.yaml explains each key."""

import math
import warnings
from bisect import bisect_right
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from moe.errors import require, require_choice, require_non_negative
from moe.registry import BIAS_RULES, LOSSES

SCOPES = ("micro_batch", "sequence", "global")


@dataclass(kw_only=True)
class BalanceConfig:
    aux_coeff: float = 0.0
    scope: str = "global"
    global_counts: str = "exact"
    z_coeff: float = 0.0
    bias_rate: float = 0.0
    bias_rule: str = "sign"
    mtp_coeff: float = 0.3
    losses: dict[str, float] = field(default_factory=dict)
    schedule: dict[str, Any] = field(default_factory=dict)  # a strength's name -> [[step, factor], ...]

    def __post_init__(self) -> None:
        require_non_negative("balance", self, "aux_coeff", "z_coeff", "bias_rate", "mtp_coeff")
        require_choice("balance.scope", self.scope, SCOPES)
        require_choice("balance.global_counts", self.global_counts, ("exact", "running"))
        BIAS_RULES.require(self.bias_rule)
        for name, coefficient in self.losses.items():
            require(
                name not in ("aux_loss", "z_loss", "mtp_loss"),
                f"balance.losses.{name} has its own key: balance.{name[:-4]}coeff.",
            )
            LOSSES.require(name)
            require(math.isfinite(coefficient), f"balance.losses.{name}={coefficient} must be a finite number.")
        for name, points in self.schedule.items():
            require_choice("balance.schedule", name, self.strengths)
            require(
                _is_curve(points),
                f"balance.schedule.{name}={points} must be pairs of a step and a factor of 0 or more, with rising "
                "steps, as in [[1000,1],[2000,0]].",
            )
            if not self.strengths[name]:
                warnings.warn(f"balance.schedule.{name} does nothing, since it multiplies a {name} of 0.", stacklevel=1)
        factor = max(factor for _, factor in self.schedule.get("bias_rate", [[0, 1]]))
        require(
            self.bias_rule != "quantile" or self.bias_rate * factor <= 1,
            f"balance.bias_rate={self.bias_rate}{f' times its schedule of {factor}' * (factor != 1)} would overshoot: "
            "for balance.bias_rule=quantile it is the share of the way to an even load. Keep it at 1 or less.",
        )

    @property
    def needs_global_counts(self) -> bool:
        return self.scope == "global" and self.aux_coeff > 0

    @property
    def strengths(self) -> dict[str, float]:
        """All that `schedule` can scale."""
        return {name: getattr(self, name) for name in ("aux_coeff", "z_coeff", "bias_rate", "mtp_coeff")} | self.losses

    def strength(self, name: str, step: int) -> float:
        """Its factor is linear between two points of its schedule, and constant before the first and after the last."""
        points = self.schedule.get(name, [[0, 1]])
        after = bisect_right(points, step, key=lambda point: point[0])
        (start, first), (end, last) = points[max(after - 1, 0)], points[min(after, len(points) - 1)]
        factor = first if start == end else first + (last - first) * (step - start) / (end - start)
        return self.strengths[name] * factor


def _is_curve(points: Any) -> bool:
    def is_point(point: Any) -> bool:
        is_pair = isinstance(point, list) and len(point) == 2
        return is_pair and all(type(each) in (int, float) and 0 <= each < math.inf for each in point)

    is_list = isinstance(points, list) and len(points) > 0 and all(map(is_point, points))
    return is_list and all(earlier[0] < later[0] for earlier, later in pairwise(points))
