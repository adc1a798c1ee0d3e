"""Context parallelism, as in DeepSpeed-Ulysses: each of C ranks holds one of C consecutive parts of every sequence.

Only two things in a decoder look beyond a token's own position, attention and MTP's look ahead, and both are wrapped
here. A batch's `documents` stay whole.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


def divide_sequences(decoder: Any, ranks: dist.ProcessGroup) -> None:
    decoder.ahead = functools.partial(_ahead, ranks, decoder.ahead)
    for block in decoder.blocks():
        block.self_attn.attend = functools.partial(_attend, ranks, block.self_attn.attend)


def _attend(
    ranks: dist.ProcessGroup,
    attend: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *others: Any,
    sinks: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """Trades [B, S / C, heads, size] for [B, S, heads / C, size], attends as one device would, and trades back."""
    size = ranks.size()
    if (copies := size // math.gcd(size, key.shape[2])) > 1:  # so that every rank gets whole key and value heads
        key, value = key.repeat_interleave(copies, 2), value.repeat_interleave(copies, 2)
    whole = (_trade(each, ranks, divided=2, joined=1) for each in (query, key, value))
    mixed = attend(*whole, *others, sinks=None if sinks is None else sinks.chunk(size)[ranks.rank()], **options)
    return _trade(mixed, ranks, divided=1, joined=2)


def _ahead(
    ranks: dist.ProcessGroup, ahead: Callable[..., Tensor], by_token: Tensor, depth: int, documents: Tensor | None
) -> Tensor:
    """Lengthens this rank's part [B, S / C, ...] by the next rank's first tokens."""
    length, rank = by_token.shape[1], ranks.rank()
    firsts = _trade(torch.cat([by_token[:, :depth]] * ranks.size(), 1), ranks, divided=1, joined=1)
    # The last rank takes zeros from the same tensor, since its backward pass must take part in the trade.
    following = torch.cat([firsts, torch.zeros_like(firsts)], 1).narrow(1, (rank + 1) * depth, depth)
    if documents is not None:
        documents = F.pad(documents, (0, depth)).narrow(1, rank * length, length + depth)
    return ahead(torch.cat([by_token, following], 1), depth, documents)[:, :length]


@torch.compiler.disable
def _trade(tensor: Tensor, ranks: dist.ProcessGroup, *, divided: int, joined: int) -> Tensor:
    """Sends each rank its share of one axis, and joins what arrives along another."""
    shares = tensor.unflatten(divided, (ranks.size(), -1)).movedim(divided, 0)
    return _AllToAll.apply(shares, ranks).movedim(0, joined).flatten(joined, joined + 1)


class _AllToAll(torch.autograd.Function):
    """Of equal shares [C, ...], which makes it its own transpose."""

    @staticmethod
    def forward(context: Any, shares: Tensor, ranks: dist.ProcessGroup) -> Tensor:
        context.ranks, arrived = ranks, shares.new_empty(shares.shape)
        dist.all_to_all_single(arrived, shares.contiguous(), group=ranks)
        return arrived

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradient, context.ranks), None
