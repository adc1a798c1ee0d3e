"""Moving the selection biases after a step, by whichever rule the config names."""

import torch
from torch import Tensor

from moe.config.schema import Config
from moe.internals import copy_each
from moe.model.decoder import Decoder, DecoderOutput
from moe.parallel.collectives import sum_within
from moe.parallel.meshes import Groups
from moe.registry import BIAS_RULES


class BiasUpdate:
    """Every rule gets the step's counts. One that declares a statistic also gets its sum over the global batch."""

    def __init__(self, decoder: Decoder, config: Config, groups: Groups) -> None:
        self._decoder, self._balance, self._groups = decoder, config.balance, groups
        self._routers = decoder.routers()
        moves = config.balance.bias_rate and config.trains("router")
        self._moving = {layer: router for layer, router in self._routers.items() if moves and router.table is None}
        self.needs_routings = bool(self._moving) and BIAS_RULES[config.balance.bias_rule].statistic is not None
        self._sums: dict[int, Tensor] = {}  # over this step so far; changed in place, since a CUDA graph holds them

    def begin(self) -> None:
        """Before a step, which a runner may begin twice."""
        for each in self._sums.values():
            each.zero_()

    def observe(self, output: DecoderOutput) -> None:
        """Once for each micro-batch, with the routing of each router, if it `needs_routings`."""
        for layer, routing in enumerate(output.routings, output.layers_before):
            if layer not in self._moving:
                continue
            statistic = self._moving[layer].bias_statistic(routing.logits, routing.mask, self._balance.bias_rule)
            if layer not in self._sums:
                self._sums[layer] = torch.zeros_like(statistic)
            self._sums[layer].add_(statistic)

    def current(self) -> Tensor:
        """The biases [L, E] of the whole model. Every rank asks together."""
        return sum_within(self._groups.pipeline, self._decoder.selection_biases())

    def moved(self, step: int, counts: Tensor) -> Tensor:
        """As they will be after this step, whose global batch had `counts` [L, E]."""
        statistics, rule = self._summed(), self._balance.bias_rule
        biases = self._decoder.selection_biases()
        if self._moving and (rate := self._balance.strength("bias_rate", step)):
            rows = list(biases)
            for layer, router in self._moving.items():
                rows[layer] = router.moved_bias(counts[layer], rate, rule, statistics.get(layer))
            biases = torch.stack(rows)
        return sum_within(self._groups.pipeline, biases)

    def apply(self, moved: Tensor, skip: Tensor) -> None:
        if self._routers:
            rows = torch.where(skip, self._decoder.selection_biases(), moved).unbind()
            copy_each([router.selection_bias for router in self._routers.values()], [rows[at] for at in self._routers])

    def _summed(self) -> dict[int, Tensor]:
        if not self._sums:
            return {}
        totals = sum_within(self._groups.peers, torch.stack(list(self._sums.values())))
        return dict(zip(self._sums, totals, strict=True))
