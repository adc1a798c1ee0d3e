"""The collectives of one step, as the first rank of a stage takes part in them. Those of statistics are left out."""

import math
from collections import Counter
from collections.abc import Sequence

from moe.config.schema import Config
from moe.model.decoder import Decoder
from moe.plan.dispatch import attention_widths, micro_tokens, rows_per_peer
from moe.plan.shards import Unit
from moe.plan.stages import neighbours
from moe.plan.traffic import Traffic
from moe.training.precision import DTYPES

_SIZES = 16  # bytes with which `all_to_all` tells a peer what will come


def step_traffic(config: Config, place: int, decoder: Decoder, units: Sequence[Unit]) -> Traffic:
    traffic = Traffic(config.trainer.devices)
    for unit in units:
        _add_weights(traffic, config, unit)
    _add_tokens(traffic, config, layers=sum(unit.is_experts for unit in units))
    _add_heads(traffic, config, len(decoder.blocks()))
    _add_messages(traffic, config, place, decoder, units)
    _add_muon(traffic, config, units)
    return traffic


def counting_passes(config: Config) -> int:
    """The forward passes that a step makes only to count the slots of its later micro-batches."""
    balance = config.balance
    counts = config.model.moe_layers and balance.needs_global_counts and balance.global_counts == "exact"
    return config.micro_batches - 1 if counts else 0


def _add_weights(traffic: Traffic, config: Config, unit: Unit) -> None:
    parallel, layout, count = config.parallel, config.layout, config.micro_batches
    gathers = 1 if parallel.keeps_weights else 2 * count + counting_passes(config)
    copies = range(0, layout.replicate * layout.shard, layout.shard)
    # What is kept travels a parameter at a time.
    for part in [unit._replace(parameters=[each]) for each in unit.parameters] if unit.is_kept else [unit]:
        if part.parameters:
            traffic.add_ring("all_gather", part.ranks, part.gathered_bytes, gathers)
        if part.trained:
            traffic.add_ring("reduce_scatter", part.ranks, 4 * part.trained, 1 if part.is_kept else count)
            shard = 4 * part.trained / len(part.ranks)
            traffic.add_ring("all_reduce", copies, shard, 1 if parallel.keeps_weights else count)


def _add_tokens(traffic: Traffic, config: Config, layers: int) -> None:
    """A pass sends hidden states and their slots, and gets hidden states back. Backward does the reverse."""
    ranks, chunks = range(config.layout.ep), config.parallel.chunks
    backward = layers * chunks * config.micro_batches
    again = backward * config.model.recomputes("mlp")
    forward = backward + again + layers * chunks * counting_passes(config)
    rows = rows_per_peer(config) / chunks
    hidden = rows * config.model.hidden * DTYPES[config.trainer.precision].itemsize
    slots = rows * 2 * config.topk.k * 4
    if config.parallel.dispatcher == "all_gather":
        # A recomputation ends with the last tensor that backward needs, and so before the last way back.
        for kind, times, spared in (("all_gather", forward, 0), ("reduce_scatter", backward, again // chunks)):
            traffic.add_ring(kind, ranks, len(ranks) * slots, times)
            traffic.add_ring(kind, ranks, len(ranks) * hidden, forward + backward - spared)
        return
    sizes = 0 if config.moe.pad_to_capacity else forward
    for size, times in ((hidden, 2 * (forward + backward)), (slots, forward + backward), (_SIZES, sizes)):
        traffic.add_all_to_all(ranks, [size] * len(ranks), times)


def _add_heads(traffic: Traffic, config: Config, blocks: int) -> None:
    """Context parallelism trades each of attention's inputs and its output, forward and backward."""
    cp, item = config.parallel.cp, DTYPES[config.trainer.precision].itemsize
    passes = config.micro_batches * (2 + config.model.recomputes("attention")) + counting_passes(config)
    for width in attention_widths(config):
        traffic.add_all_to_all(range(cp), [micro_tokens(config) * width * item / cp] * cp, blocks * passes)


def _add_messages(traffic: Traffic, config: Config, place: int, decoder: Decoder, units: Sequence[Unit]) -> None:
    """A stage sends hidden states on and their gradient back. The two holders of an embedding sum its gradient."""
    pp, apart = config.parallel.pp, config.trainer.world_size // config.parallel.pp
    hidden = micro_tokens(config) * config.model.hidden * DTYPES[config.trainer.precision].itemsize
    for side in neighbours(config, decoder):
        passes = config.micro_batches + counting_passes(config) * (side > 0)
        traffic.add_send(place * apart, (place + side) % pp * apart, hidden, passes)
    for each in (each for unit in units for each in unit.parameters if pp > 1 and config.model.embeds_twice):
        if each.described.role == "embedding" and each.trains:
            traffic.add_send(place * apart, (pp - 1 - place) * apart, 4 * each.size)


def _add_muon(traffic: Traffic, config: Config, units: Sequence[Unit]) -> None:
    """Matrices whose rows are sharded travel to one rank each, and back. Every rank is sent some, if only padding."""
    alike = Counter(
        (
            unit.ranks,
            each.shape,
            each.item,
            each.described.role,
            each.described.matrices,
            each.described.parameter.shape,
        )
        for unit in units
        for each in unit.parameters
        if each.moments == 1 and each.axis == len(each.shape) - 2
    )
    for (ranks, (*experts, rows, columns), item, *_), count in alike.items():
        together = max(1, len(ranks) // math.prod(experts))
        for start in range(0, count, together):
            matrices = math.ceil(min(together, count - start) * math.prod(experts) / len(ranks))
            traffic.add_all_to_all(ranks, [matrices * rows * columns * item] * len(ranks), 2)
