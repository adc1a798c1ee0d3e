"""Filling a model, sharded or not, from stored weights."""

from typing import Protocol

import torch
from torch import Tensor, nn

from moe.parallel.dtensor import shard_offsets, to_local


class WeightSource(Protocol):
    def read(self, name: str, part: tuple[slice, ...]) -> Tensor:
        """That part, one slice for each axis, of the decoder's tensor `name`, in its stored dtype."""


@torch.no_grad()
def load_weights(model: nn.Module, source: WeightSource) -> None:
    """Each rank asks only for its own shards, one tensor at a time."""
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        shard = to_local(tensor)
        if shard.numel():
            part = (slice(start, start + size) for start, size in zip(shard_offsets(tensor), shard.shape, strict=True))
            shard.copy_(source.read(name, tuple(part)))
