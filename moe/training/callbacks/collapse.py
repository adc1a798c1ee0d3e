"""The warning when routing collapses."""

import logging
from collections.abc import Sequence
from typing import Any

from lightning import Trainer

from moe.config.schema import Config
from moe.training.internals import StepCallback
from moe.training.metrics import of_layer

log = logging.getLogger(__name__)

# A layer has collapsed when it uses less than this share of the experts beyond the k that it cannot avoid.
_COLLAPSED = 0.25
# For this many steps on end. A new router often crowds a few experts for a while, and recovers.
_PATIENCE = 150


class CollapseWatch(StepCallback):
    """Warns once, when some layer has sent nearly all tokens to the same few experts for a long time."""

    def __init__(self, config: Config, history: Sequence[dict[str, Any]] = ()) -> None:
        self.config, self.warned = config, False
        self.since: dict[int, int] = {}  # collapsed layer -> the first step at which it was seen so
        for row in history:  # so that a resume does not start the wait anew
            self.observe(row["step"], row)

    def on_step_end(self, trainer: Trainer, module: Any) -> None:
        if module.metrics:
            self.observe(trainer.global_step, module.metrics)

    def observe(self, step: int, metrics: dict[str, float]) -> None:
        config = self.config
        experts, k = config.moe.num_experts, config.topk.k
        reachable = min(experts, k * config.data.global_batch * config.data.seq_len)  # a small batch cannot use all
        if self.warned or reachable == k:
            return
        # The number of evenly loaded experts that would give the same entropy.
        used = {layer: experts ** metrics[of_layer("moe/load_entropy", layer)] for layer in config.model.moe_layers}
        collapsed = [layer for layer, count in used.items() if count < k + _COLLAPSED * (reachable - k)]
        self.since = {layer: self.since.get(layer, step) for layer in collapsed}
        if lasting := [layer for layer, first in self.since.items() if step - first >= _PATIENCE]:
            self.warned, worst = True, min(lasting, key=used.__getitem__)
            log.warning(
                f"Routing has collapsed: since step {self.since[worst]}, layer {worst} in effect uses "
                f"{used[worst]:.0f} of its {experts} experts. {self._remedy()}"
            )

    def _remedy(self) -> str:
        balance = self.config.balance
        keys = [
            f"balance.{key} (now {value})" for key in ("bias_rate", "aux_coeff") if (value := getattr(balance, key))
        ]
        first = f"Raise {' or '.join(keys)}" if keys else "Balance it with balance=aux or balance=bias"
        return f"{first}, or lower optim.lr."
