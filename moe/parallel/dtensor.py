"""The one place that unwraps DTensors."""

from torch import Tensor
from torch.distributed.tensor import DTensor

from moe.internals import compute_local_shape_and_global_offset


def to_local(tensor: Tensor) -> Tensor:
    """This rank's shard. Autograd follows it."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def shard_offsets(tensor: Tensor) -> tuple[int, ...]:
    """Where this rank's shard begins in the whole tensor, along each axis."""
    if not isinstance(tensor, DTensor):
        return (0,) * tensor.ndim
    return compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)[1]
