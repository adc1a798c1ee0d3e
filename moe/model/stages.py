"""Dividing a decoder's blocks into the stages of a pipeline."""

import functools
from itertools import accumulate, pairwise

from moe.config.schema import Config
from moe.model.decoder import Decoder
from moe.model.flops import flops_by_block


def pipeline_stages(config: Config, outline: Decoder) -> list[range]:
    """The blocks of each. Rank r of the pipeline runs the stages r, r + pp, and so on. `outline` is the whole model."""
    sizes = config.parallel.pp_layers or even_sizes(tuple(flops_by_block(config, outline)), config.parallel.stages)
    return [range(start, end) for start, end in pairwise(accumulate(sizes, initial=0))]


def frozen_stages(config: Config, outline: Decoder) -> list[range]:
    """Those whose blocks have nothing to train. A pipeline cannot run with one."""
    stages = pipeline_stages(config, outline) if config.parallel.pp > 1 else []
    return [
        part
        for part in stages
        if not any(parameter.requires_grad for index in part for parameter in outline.layers[index].parameters())
    ]


@functools.cache
def even_sizes(costs: tuple[float, ...], count: int) -> tuple[int, ...]:
    """The slowest stage sets the pace, so it is made as fast as can be, and then the next slowest."""
    before = list(accumulate(costs, initial=0.0))

    @functools.cache
    def best(end: int, stages: int) -> tuple[list[float], tuple[int, ...]]:
        """Of the blocks before `end`: the stages' costs from the largest down, and their sizes in order."""
        if stages == 1:
            return [before[end]], (end,)
        options = ((best(start, stages - 1), start) for start in range(stages - 1, end))
        # Among equals the early stages get fewer blocks, since they hold the activations of more micro-batches.
        return min(
            (sorted([*spent, before[end] - before[start]], reverse=True), (*sizes, end - start))
            for (spent, sizes), start in options
        )

    return best(len(costs), count)[1]
