"""The memory of the fullest device, at the fullest moment of a step."""

import math
from typing import Any, NamedTuple

from torch import Tensor, nn

from moe.config.schema import Config
from moe.model.decoder import Decoder
from moe.model.loss import CHUNK_LOGITS
from moe.plan.activations import Activations
from moe.training.optim.build import muon_parts
from moe.training.resolve import keeps_working_weights, sums_in_bf16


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
    weights, optimizer, muon_workspace = _state(config, decoder, saved.item)
    accumulates = config.data.global_batch > config.micro_batch * config.trainer.world_size
    head = decoder.lm_head.weight.numel()
    sizes = [_computed_size(block, layout.ep) for block in blocks]
    kept = [saved.block(block.is_sparse) for block in blocks]
    recompute = config.model.recompute

    # Unsharded, the weights' bf16 casts are kept, or saved for backward. FSDP2 gathers them anew, one block ahead.
    working = keeps_working_weights(config)
    kept_copies = weights / 2 * working
    all_gradients = weights / 2 if sums_in_bf16(config) else weights
    cast = 0 if layout.sharded or working or saved.item == 4 else saved.item
    gathered = saved.item * (1 + config.parallel.prefetch) * max(sizes) if layout.sharded else 0
    if layout.sharded:  # a unit's whole gradient, and its fp32 copy that is being reduced
        in_flight = (saved.item + 4) * max(*sizes, head)
    elif working:  # the experts' kernels add to the sums, and any other gradient lives until it is added
        in_flight = 2 * max(each.numel() for name, each in decoder.named_parameters() if not _is_routed(name))
    else:  # one parameter's gradient, until it is cast or added to the sum
        in_flight = (cast + 4 * accumulates) * max(each.numel() for each in decoder.parameters())

    def moment(name: str, gradients: float, copies: float, activations: float, logits: float, work: float) -> Memory:
        parts = {
            "weights": weights,
            "gradients": gradients,
            "optimizer state": optimizer,
            "gathered weights" if layout.sharded else "bf16 weights": copies + kept_copies,
            "activations": activations,
            "logits": logits,
            "workspace": work,
        }
        return Memory(name, parts, weights + kept_copies + all_gradients + optimizer)

    earlier_gradients = all_gradients * (accumulates or working)
    all_kept = saved.stream * len(blocks) if recompute else sum(kept)
    all_casts = 0 if recompute else cast * sum(sizes)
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
            all_casts + (saved.item * head + gathered / 2 if layout.sharded else cast * head),
            all_kept + saved.normed(config.model.hidden),
            logit_copies * saved.item * logits,
            loss_work,
        ),
        moment(
            "the backward pass of the last block",
            earlier_gradients,
            all_casts + gathered + recompute * cast * sizes[-1],
            all_kept + recompute * kept[-1],
            0,
            block_work,
        ),
        moment("the backward pass of the first block", all_gradients, gathered, kept[0], 0, block_work),
        moment("the optimizer's step", all_gradients, 0, 0, 0, muon_workspace),
    ]
    return max(moments, key=lambda each: each.total)


def _state(config: Config, decoder: Decoder, item: int) -> tuple[int, int, int]:
    """Bytes on one rank: of the weights, of the optimizer's state, and of Muon's largest iteration."""
    weights = optimizer = workspace = 0
    for name, parameter in decoder.named_parameters():
        size = _shard_size(config, name, parameter)
        is_muons = muon_parts(name, parameter, config.optim) is not None
        weights += 4 * size
        optimizer += (4 if is_muons else 8) * size
        if is_muons:  # the direction, and the iteration's operands, of at least one whole matrix
            workspace = max(workspace, 4 * item * max(size, math.prod(parameter.shape[-2:])))
    return weights, optimizer, workspace


def _shard_size(config: Config, name: str, parameter: Tensor) -> int:
    """The elements of the first rank's shard, which is the largest. Mirrors moe/parallel/sharding.py."""
    (rows, *rest), ranks = parameter.shape, config.layout.shard
    if _is_routed(name):
        rows, ranks = rows // config.layout.ep, ranks // config.layout.ep
        if rest[0] % ranks == 0:
            return rows * math.prod(rest) // ranks
    return math.ceil(rows / ranks) * math.prod(rest)


def _computed_size(block: nn.Module, ep: int) -> int:
    """The elements of a block's weights that one rank computes with."""
    return sum(parameter.numel() // (ep if _is_routed(name) else 1) for name, parameter in block.named_parameters())


def _is_routed(name: str) -> bool:
    return ".experts." in name
