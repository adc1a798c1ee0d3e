"""Moving the selection biases after a step, by whichever rule the config names."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moe.config.schema import Config
from moe.model.decoder import Decoder
from moe.parallel.collectives import sum_over_ranks
from moe.registry import BIAS_RULES
from moe.routing.choice import TokenRouting
from moe.routing.router import Router


class BiasUpdate:
    """Every rule gets the step's counts. One that declares a statistic also gets its sum over the global batch."""

    def __init__(self, decoder: Decoder, config: Config) -> None:
        self._decoder, self._balance = decoder, config.balance
        self._routers = [layer.router for layer in decoder.moe_layers()]
        moves = config.balance.bias_rate and config.trains("router")
        self._moving = {router for router in self._routers if moves and router.table is None}
        self.needs_routings = bool(self._moving) and BIAS_RULES[config.balance.bias_rule].statistic is not None
        self._sums: dict[Router, Tensor] = {}  # over this step so far; changed in place, since a CUDA graph holds them

    def observe(self, routings: Sequence[TokenRouting]) -> None:
        """Once for each micro-batch, with the routing of each router, if it `needs_routings`."""
        for router, routing in zip(self._routers, routings, strict=True):
            if router not in self._moving:
                continue
            statistic = router.bias_statistic(routing.logits, routing.mask, self._balance.bias_rule)
            if router not in self._sums:
                self._sums[router] = torch.zeros_like(statistic)
            self._sums[router].add_(statistic)

    def moved(self, step: int, counts: Tensor) -> Tensor:
        """The biases [L, E] as they will be after this step, whose global batch had `counts` [L, E]."""
        statistics, rule = self._take_sums(), self._balance.bias_rule
        if not (self._moving and (rate := self._balance.strength("bias_rate", step))):
            return self._decoder.selection_biases()
        biases = [
            router.moved_bias(own, rate, rule, statistics.get(router))
            if router in self._moving
            else router.selection_bias
            for router, own in zip(self._routers, counts, strict=True)
        ]
        return torch.stack(biases)

    def _take_sums(self) -> dict[Router, Tensor]:
        if not self._sums:
            return {}
        totals = sum_over_ranks(torch.stack(list(self._sums.values())))
        for each in self._sums.values():
            each.zero_()
        return dict(zip(self._sums, totals, strict=True))
