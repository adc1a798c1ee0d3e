"""The memory of the fullest device, at the fullest moment of a step."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, cast

from moe.config.schema import Config
from moe.model.block import Block
from moe.model.decoder import Decoder
from moe.model.head import chunk_tokens
from moe.plan.activations import Activations
from moe.plan.shards import Unit
from moe.plan.stages import most_waiting, neighbours
from moe.training.optim.muon import batch_size
from moe.training.precision import MixedPrecision


class Memory(NamedTuple):
    moment: str
    parts: dict[str, float]  # bytes
    state: float  # weights, gradients and optimizer state: exact, and needed whatever the batch

    @property
    def total(self) -> float:
        return sum(self.parts.values())


def peak_memory(config: Config, place: int, decoder: Decoder, units: Sequence[Unit]) -> Memory:
    """Of tensors, as `torch.cuda.max_memory_allocated` counts. `decoder` is what that place in the pipeline holds."""
    saved = Activations(config)
    state, blocks = _state(config, units, saved), decoder.blocks()
    passing = (_sharded if config.layout.sharded else _unsharded)(config, decoder, units, state, saved)

    def moment(name: str, gradients: float, copies: float, activations: float, logits: float, work: float) -> Memory:
        parts = {
            "weights": state.weights,
            "gradients": gradients,
            "optimizer state": state.optimizer,
            "gathered weights" if config.layout.sharded else "bf16 weights": copies + state.copies,
            "activations": activations,
            "logits": logits,
            "workspace": work,
            # PyTorch's schedules keep room for every message of a step.
            "pipeline buffers": config.micro_batches * len(neighbours(config, decoder)) * saved.stream,
        }
        return Memory(name, parts, state.weights + state.copies + state.gradients + state.optimizer)

    by_stage = [sum(saved.kept(cast(Block, decoder.layers[index])) for index in part) for part in decoder.parts]
    by_stage[-1] += sum(saved.kept(block) + saved.mtp_join() for block in blocks[len(blocks) - len(decoder.mtp) :])
    kept, has_head = most_waiting(config, place, by_stage), decoder.lm_head is not None
    head = has_head and saved.item * decoder.lm_head.weight.numel() * decoder.lm_head.weight.requires_grad
    # A matrix that is used again keeps the head's gradient waiting.
    work = passing.in_flight + head * bool(config.model.tie_embeddings or config.model.mtp_depth)
    last, first = blocks[-1], next((block for block in blocks if block.is_sparse), blocks[0])
    moments = [
        moment(
            "the backward pass of the last block",
            passing.gradients,
            passing.for_block,
            kept + saved.recomputed(last),
            0,
            work + saved.workspace(last),
        ),
        moment(
            "the backward pass of the first block",
            max(state.gradients, passing.gradients),
            passing.for_block,
            saved.kept(first) + saved.recomputed(first),
            0,
            work + saved.workspace(first),
        ),
        moment("the optimizer's step", state.gradients, 0, 0, 0, state.workspace),
    ]
    if has_head:
        ends = kept + saved.normed(config.model.hidden), *_loss(config, decoder, saved, head)
        moments.insert(0, moment("the head and the loss", passing.gradients, passing.for_head, *ends))
    return max(moments, key=lambda each: each.total)


def _loss(config: Config, decoder: Decoder, saved: Activations, head: int) -> tuple[float, float]:
    """The bytes of a chunk's logits, and of the workspace. `head` is those of the head's gradient."""
    vocab_size = decoder.lm_head.out_features
    logits = chunk_tokens(saved.tokens, vocab_size) * vocab_size
    unfused = 0 if saved.fused else 4 if saved.item == 4 else 8  # their logarithms, and any fp32 copy
    return saved.item * logits, (1 + config.model.mtp_depth) * (head + saved.stream) + unfused * logits


class _State(NamedTuple):
    """Bytes on one rank."""

    weights: int
    copies: int
    gradients: int
    optimizer: int
    workspace: int  # of Muon's largest iteration


def _state(config: Config, units: Sequence[Unit], saved: Activations) -> _State:
    precision, weights, copies, gradients, optimizer = MixedPrecision(config), 0, 0, 0, 0
    iterated = Counter({0: 0})  # Muon's parameters by size: a shard, but at least one whole matrix
    for each, is_kept, sharers in ((each, unit.is_kept, unit.ranks) for unit in units for each in unit.parameters):
        parameter, role, size = each.described.parameter, each.described.role, each.size
        ranks = len(sharers) if is_kept else 1  # whose shards it holds the copy and the gradient of
        weights += parameter.itemsize * size  # LoRA's base has no fp32 master
        is_copied = (is_kept or precision.keeps_copy(role)) and (ranks > 1 or parameter.itemsize != each.item)
        copies += each.item * ranks * size * is_copied
        if saved.casts and each.is_fp8 and (is_kept or not config.layout.sharded):
            copies += 2 * ranks * size  # its cast, and that of its transpose
        gradients += precision.sum_dtype(role).itemsize * ranks * size * each.trains
        optimizer += 4 * each.moments * size
        iterated[max(size, math.prod(parameter.shape[-2:]))] += each.moments == 1
    one_by_one = config.trainer.accelerator == "cpu" or config.layout.sharded
    largest = max(size * min(count, batch_size(size, one_by_one)) for size, count in iterated.items())
    return _State(weights, copies, gradients, optimizer, 4 * precision.dtype.itemsize * largest)  # with its operands


class _Passing(NamedTuple):
    """Bytes that the weights add while a backward pass runs."""

    gradients: float  # as it begins
    for_head: float  # gathered weights
    for_block: float
    in_flight: float  # gradients on their way to the sum


def _unsharded(config: Config, decoder: Decoder, units: Sequence[Unit], state: _State, saved: Activations) -> _Passing:
    return _Passing(state.gradients, 0, 0, _being_added(units, saved))


def _being_added(units: Sequence[Unit], saved: Activations) -> int:
    """Fused experts add to the sums, and any other gradient lives until it is added."""
    added = (unit for unit in units if not (unit.is_experts and saved.backend.fused))
    sizes = (len(unit.ranks) * each.size * each.trains for unit in added for each in unit.parameters)
    return saved.item * max(sizes, default=0)


def _sharded(config: Config, decoder: Decoder, units: Sequence[Unit], state: _State, saved: Activations) -> _Passing:
    parallel, accumulates = config.parallel, config.micro_batches > 1
    by_module = {unit.module: unit for unit in units}
    blocks = [[by_module[each] for each in block.modules() if each in by_module] for block in decoder.blocks()]

    def in_flight(unit: Unit) -> int:
        """FSDP2 holds a unit's whole gradient, and the fp32 copy that is being reduced."""
        return _being_added([unit], saved) if unit.is_kept else unit.trained * (saved.item + 4)

    flying = max(sum(map(in_flight, group)) for group in (*blocks, *([unit] for unit in units)))
    gradients = state.gradients if accumulates else 4 * sum(unit.trained for unit in units if unit.is_kept)
    if parallel.keeps_weights:
        resident = sum(unit.gathered_bytes for unit in units if not unit.is_kept)
        return _Passing(gradients, resident, resident, flying)
    # FSDP2 gathers one block ahead, and the decoder's own unit for the whole pass.
    window = (1 + parallel.prefetch) * max(sum(unit.gathered_bytes for unit in block) for block in blocks)
    root, head = units[-1].gathered_bytes, by_module.get(decoder.lm_head)
    return _Passing(gradients, root + (head.gathered_bytes if head else 0) + window / 2, root + window, flying)
