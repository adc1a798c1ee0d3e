"""The memory of the fullest device, at the fullest moment of a step."""

import math
from collections import Counter
from typing import Any, NamedTuple

from torch import nn

from moe.config.schema import Config
from moe.model.decoder import Decoder
from moe.model.loss import CHUNK_LOGITS
from moe.model.roles import Described, described_parameters
from moe.plan.activations import Activations
from moe.training.optim.muon import batch_size, takes_muon
from moe.training.precision import MixedPrecision


class Memory(NamedTuple):
    moment: str
    parts: dict[str, float]  # bytes
    state: float  # weights, gradients and optimizer state: exact, and needed whatever the batch

    @property
    def total(self) -> float:
        return sum(self.parts.values())


def peak_memory(config: Config, decoder: Decoder) -> Memory:
    """Of tensors, as `torch.cuda.max_memory_allocated` counts. `config` has no `auto` left; `decoder` may be meta."""
    layout, saved = config.layout, Activations(config)
    blocks: list[Any] = list(decoder.layers)
    state = _state(config, decoder)
    accumulates = config.data.global_batch > config.micro_batch * config.trainer.world_size
    head = decoder.lm_head.weight.numel()
    sizes = [_computed_size(block, layout.ep) for block in blocks]
    kept = [saved.block(block.is_sparse) for block in blocks]
    recompute = config.model.recompute

    # FSDP2 gathers the weights one block ahead.
    gathered = saved.item * (1 + config.parallel.prefetch) * max(sizes) if layout.sharded else 0
    if layout.sharded:  # a unit's whole gradient, and its fp32 copy that is being reduced
        trained = (_computed_size(block, layout.ep, trained=True) for block in blocks)
        in_flight = (saved.item + 4) * max(*trained, head * decoder.lm_head.weight.requires_grad)
    else:  # fused experts add to the sums, and any other gradient lives until it is added
        added = (each for each in described_parameters(decoder) if each.role != "experts" or not saved.backend.fused)
        in_flight = saved.item * max(each.parameter.numel() * each.parameter.requires_grad for each in added)

    def moment(name: str, gradients: float, copies: float, activations: float, logits: float, work: float) -> Memory:
        parts = {
            "weights": state.weights,
            "gradients": gradients,
            "optimizer state": state.optimizer,
            "gathered weights" if layout.sharded else "bf16 weights": copies + state.copies,
            "activations": activations,
            "logits": logits,
            "workspace": work,
        }
        return Memory(name, parts, state.weights + state.copies + state.gradients + state.optimizer)

    earlier_gradients = state.gradients * (accumulates or not layout.sharded)
    all_kept = saved.stream * len(blocks) if recompute else sum(kept)
    logits = saved.tokens * decoder.lm_head.out_features
    if saved.fused:  # the logits turn into their gradient, from which the head's comes
        logit_copies, loss_work = 1, saved.item * head + saved.stream
    else:  # a chunk's probabilities, and any fp32 copy
        logit_copies, loss_work = 2, min(logits, CHUNK_LOGITS) * (4 if saved.item == 4 else 8)
    block_work = in_flight + saved.expert_workspace()
    moments = [
        moment(
            "the backward pass of the loss",
            earlier_gradients,
            saved.item * head + gathered / 2 if layout.sharded else 0,
            all_kept + saved.normed(config.model.hidden),
            logit_copies * saved.item * logits,
            loss_work,
        ),
        moment(
            "the backward pass of the last block",
            earlier_gradients,
            gathered,
            all_kept + recompute * kept[-1],
            0,
            block_work,
        ),
        moment("the backward pass of the first block", state.gradients, gathered, kept[0], 0, block_work),
        moment("the optimizer's step", state.gradients, 0, 0, 0, state.workspace),
    ]
    return max(moments, key=lambda each: each.total)


class _State(NamedTuple):
    """Bytes on one rank."""

    weights: int
    copies: int
    gradients: int
    optimizer: int  # a plug-in's is taken to be AdamW's
    workspace: int  # of Muon's largest iteration


def _state(config: Config, decoder: Decoder) -> _State:
    precision, weights, copies, gradients, optimizer = MixedPrecision(config), 0, 0, 0, 0
    iterated: Counter[int] = Counter()  # Muon's parameters by size: a shard, but at least one whole matrix
    for each in described_parameters(decoder):
        size = _shard_size(config, each)
        weights += each.parameter.itemsize * size  # LoRA's base has no fp32 master
        if precision.keeps_copy(each.role) and each.parameter.dtype != precision.dtype:
            copies += precision.dtype.itemsize * size
        if each.parameter.requires_grad:
            is_muons = config.optim.name == "muon" and takes_muon(each.role, each.matrices)
            gradients += precision.sum_dtype(each.role).itemsize * size
            optimizer += (4 if is_muons else 8) * size
            iterated[max(size, math.prod(each.parameter.shape[-2:]))] += is_muons
    one_by_one = config.trainer.accelerator == "cpu" or config.layout.sharded
    largest = max(size * min(count, batch_size(size, one_by_one)) for size, count in iterated.items())
    return _State(weights, copies, gradients, optimizer, 4 * precision.dtype.itemsize * largest)  # with its operands


def _shard_size(config: Config, described: Described) -> int:
    """The elements of the first rank's shard, which is the largest. Mirrors moe/parallel/sharding.py."""
    (rows, *rest), ranks = described.parameter.shape, config.layout.shard
    if described.role == "experts":
        rows, ranks = rows // config.layout.ep, ranks // config.layout.ep
        if rest[0] % ranks == 0:
            return rows * math.prod(rest) // ranks
    return math.ceil(rows / ranks) * math.prod(rest)


def _computed_size(block: nn.Module, ep: int, trained: bool = False) -> int:
    """The elements of a block's weights that one rank computes with, or of those that are `trained`."""
    counted = (each for each in described_parameters(block) if each.parameter.requires_grad or not trained)
    return sum(each.parameter.numel() // (ep if each.role == "experts" else 1) for each in counted)
