"""The gradient norm, and clipping, for parameters on any mix of meshes."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moe.internals import multiply_each, norm_of_each
from moe.parallel.collectives import sum_over_ranks
from moe.parallel.dtensor import to_local


def gradient_norm(parameters: Iterable[nn.Parameter]) -> Tensor:
    """The norm of the whole gradient, the same on every rank. Only its mesh's ranks may pass a parameter."""
    grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
    shards = [to_local(grad) for grad in grads]
    # A CPU adds up a long fp32 vector with enough error to make the norm depend on the layout.
    norms = norm_of_each(shards, dtype=torch.float64 if shards[0].is_cpu else torch.float32)
    shares = torch.tensor([1 / _copies(grad) for grad in grads]).to(shards[0].device, non_blocking=True)
    return sum_over_ranks((torch.stack(norms).square() * shares).sum()).sqrt().float()


def clipping_divisor(norm: Tensor, max_norm: float | None) -> Tensor:
    """What to divide a gradient by, so that its norm is at most `max_norm`."""
    return torch.ones_like(norm) if max_norm is None else (norm / max_norm).clamp(min=1.0)


def divide_gradients(parameters: Iterable[nn.Parameter], divisor: Tensor) -> None:
    shards = [to_local(parameter.grad) for parameter in parameters if parameter.grad is not None]
    multiply_each(shards, 1 / divisor)


def _copies(tensor: Tensor) -> int:
    """How many ranks hold each element."""
    if not isinstance(tensor, DTensor):
        return 1
    sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in sizes if placement.is_replicate())
