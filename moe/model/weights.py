"""Filling a model, sharded or not, from stored weights."""

from typing import Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from moe.model.roles import described_parameters
from moe.parallel.dtensor import shard_offsets, to_local


class WeightSource(Protocol):
    def read(self, name: str, part: tuple[slice, ...]) -> Tensor:
        """That part, one slice for each axis, of the decoder's tensor `name`, in its stored dtype."""


@runtime_checkable
class SharedSource(Protocol):
    def fill(self, tensors: dict[str, Tensor]) -> None:
        """All of them at once, on every rank together, so that the ranks can share the reading."""


@torch.no_grad()
def load_weights(model: nn.Module, source: WeightSource) -> None:
    """Each rank gets only its own shards, one tensor at a time. Adapters are left as they are."""
    parameters = {each.name: each.parameter for each in described_parameters(model) if not each.factor}
    tensors: dict[str, Tensor] = {**parameters, **dict(model.named_buffers())}
    if isinstance(source, SharedSource):
        source.fill(tensors)
    else:
        read_shards(tensors, source)


@torch.no_grad()
def read_shards(tensors: dict[str, Tensor], source: WeightSource) -> None:
    for name, tensor in tensors.items():
        shard = to_local(tensor)
        if shard.numel():
            part = (slice(start, start + size) for start, size in zip(shard_offsets(tensor), shard.shape, strict=True))
            shard.copy_(source.read(name, tuple(part)))
