"""What the ranks at one place in a pipeline hold, and for how long. Without a pipeline there is one such place."""

import copy
import functools
from collections.abc import Sequence
from itertools import accumulate

from moe.config.schema import Config
from moe.model.decoder import Decoder
from moe.model.flops import flops_by_block
from moe.model.stages import pipeline_stages


def held_by_each(config: Config, decoder: Decoder) -> list[Decoder]:
    """For each of the `parallel.pp` places, the decoder that its ranks would keep."""
    return _held_by_each(decoder, tuple(pipeline_stages(config, decoder)), config.parallel.pp)


@functools.lru_cache(2)  # a search asks again and again
def _held_by_each(decoder: Decoder, stages: tuple[range, ...], pp: int) -> list[Decoder]:
    held = [copy.deepcopy(decoder, {id(block): block for block in decoder.blocks()}) for _ in range(pp)]
    for place, each in enumerate(held):
        each.keep(list(stages[place::pp]))
    return held


def most_waiting(config: Config, place: int, kept: Sequence[float]) -> float:
    """The most bytes that wait for a backward pass at once, if a pass through each of its stages keeps `kept`."""
    pp, count = config.parallel.pp, len(kept)
    later = pp - 1 - place
    ahead = later if count == 1 else (count - 1) * pp + 2 * later  # forward passes before the first backward one
    turns = [index // pp % count for index in range(config.micro_batches * count)]
    taken = list(accumulate(kept[turn] for turn in turns))
    freed = accumulate((kept[-1 - turn] for turn in turns), initial=0)
    return max(more - less for more, less in zip(taken[min(ahead, len(turns) - 1) :], freed, strict=False))


def neighbours(config: Config, decoder: Decoder) -> list[int]:
    """For each end of its stages that has another stage beyond it, -1 or 1: where that one's place is from here."""
    ends = ((part.start > 0, part.stop < config.model.layers) for part in decoder.parts)
    return [side for sides in ends for side, is_open in zip((-1, 1), sides, strict=True) if is_open]


def bubble(config: Config, decoder: Decoder) -> float:
    """The share of a step for which the average rank waits: as the pipeline fills and drains, and for the slowest."""
    parallel, flops, stages = config.parallel, flops_by_block(config, decoder), pipeline_stages(config, decoder)
    slowest = max(
        sum(flops[index] for part in stages[place :: parallel.pp] for index in part) for place in range(parallel.pp)
    )
    turns = config.micro_batches + (parallel.pp - 1) / parallel.pp_interleave
    return 1 - sum(flops) / parallel.pp * config.micro_batches / (slowest * turns)
