"""Collectives over all ranks that also work where there is only one process."""

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from moe.errors import UserError

T = TypeVar("T")

CLONES = "clones"  # the backend of `moe rehearse`, where no other rank exists
_PATIENCE = timedelta(days=1)


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def sum_over_ranks(tensor: Tensor) -> Tensor:
    return sum_within(dist.group.WORLD, tensor)


def sum_within(group: dist.ProcessGroup | None, tensor: Tensor) -> Tensor:
    """None is this rank alone."""
    if group is None or group.size() == 1:
        return tensor
    total = tensor.clone()
    dist.all_reduce(total, group=group)
    return total


def host_group(channel: str = "main") -> dist.ProcessGroup | None:
    """All ranks over gloo, or None for a lone one. It leaves the devices alone, and waits while a rank tokenizes.

    Each thread needs its own channel, which the ranks' main threads must have asked for together.
    """
    return _host_group(dist.group.WORLD, channel) if world_size() > 1 else None


@functools.cache
def _host_group(world: dist.ProcessGroup, channel: str) -> dist.ProcessGroup:
    return dist.new_group(backend=CLONES if dist.get_backend() == CLONES else "gloo", timeout=_PATIENCE)


def gather_from_ranks(value: T, channel: str = "main") -> list[T]:
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value, host_group(channel))
    return values


def on_every_rank(action: Callable[[], T], channel: str = "main") -> list[T]:
    """Every rank's result. A user's mistake or a file error on one is raised on all, so that none is left waiting."""
    host_group(channel)  # made while the ranks are still together
    return [_unwrap(each) for each in gather_from_ranks(_attempt(action), channel)]


def on_first_rank(action: Callable[[], T], channel: str = "main") -> T:
    """Runs `action` on rank 0 alone, and gives every rank its result or its error."""
    group = host_group(channel)
    outcome: list[Any] = [_attempt(action) if rank() == 0 else None]
    if group is not None:
        dist.broadcast_object_list(outcome, 0, group)
    return _unwrap(outcome[0])


def _attempt(action: Callable[[], T]) -> T | UserError | OSError:
    try:
        return action()
    except (UserError, OSError) as error:
        return error


def _unwrap(outcome: T | UserError | OSError) -> T:
    if isinstance(outcome, UserError | OSError):
        raise outcome
    return outcome
