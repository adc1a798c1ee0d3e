"""What the first rank, whose shards are the largest, holds of each parameter. Sizes are in elements."""

import math
from typing import NamedTuple

from torch import nn

from moe.config.schema import Config
from moe.model.decoder import Decoder
from moe.model.roles import Described, described_parameters
from moe.parallel.sharding import expert_axis, stages_of
from moe.training.optim.muon import takes_muon
from moe.training.precision import MixedPrecision


class Held(NamedTuple):
    described: Described
    shape: tuple[int, ...]  # of the shard
    axis: int  # along which it is cut
    item: int  # bytes of an element as the model computes with it
    moments: int  # of the optimizer, each in fp32; a plug-in is taken to have AdamW's two

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def trains(self) -> bool:
        return self.described.parameter.requires_grad

    @property
    def is_fp8(self) -> bool:
        return self.described.matrices > 0 and getattr(self.described.owner, "fp8", False)


class Unit(NamedTuple):
    """The parameters that FSDP2 gathers, and whose gradients it reduces, in one collective."""

    module: nn.Module
    parameters: list[Held]
    ranks: range  # that share them
    is_experts: bool
    is_kept: bool  # by `moe.parallel.keeping`, in place of FSDP2

    @property
    def gathered_bytes(self) -> int:
        return len(self.ranks) * sum(each.size * each.item for each in self.parameters)

    @property
    def trained(self) -> int:
        """The elements of its gradient before the reduction."""
        return len(self.ranks) * sum(each.size for each in self.parameters if each.trains)


def units_of(config: Config, decoder: Decoder) -> list[Unit]:
    """The decoder's own is the last, and may be empty."""
    layout, precision = config.layout, MixedPrecision(config)
    left = {each.parameter: each for each in described_parameters(decoder)}
    keeps_all = layout.sharded and config.parallel.keeps_gradients
    experts = {layer.experts for layer in decoder.moe_layers()}

    def held(described: Described, ep: int, ranks: int) -> Held:
        shape = list(described.parameter.shape)
        axis = expert_axis(shape, ep, ranks) if described.role == "experts" else 0
        shape[0] //= ep
        shape[axis] = math.ceil(shape[axis] / ranks)
        is_muons = config.optim.name == "muon" and takes_muon(described.role, described.matrices)
        moments = (1 if is_muons else 2) * described.parameter.requires_grad
        return Held(described, tuple(shape), axis, precision.compute_dtype(described.role).itemsize, moments)

    def unit(module: nn.Module) -> Unit:
        ranks = range(0, layout.shard, layout.ep if module in experts else 1)
        parameters = [held(left.pop(each), ranks.step, len(ranks)) for each in module.parameters() if each in left]
        is_whole = module in experts and len(ranks) == 1 and layout.sharded and config.parallel.keeps_weights
        return Unit(module, parameters, ranks, module in experts, is_whole or keeps_all)

    return [*(unit(module) for stage in stages_of(decoder) for module in reversed(stage)), unit(decoder)]
