"""Collectives over all ranks that also work where there is only one process."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from moe.errors import UserError

T = TypeVar("T")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def sum_over_ranks(tensor: Tensor) -> Tensor:
    if world_size() == 1:
        return tensor
    total = tensor.clone()
    dist.all_reduce(total)
    return total


def gather_from_ranks(value: T) -> list[T]:
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def on_every_rank(action: Callable[[], T]) -> list[T]:
    """Every rank's result. A user's mistake or a file error on one is raised on all, so that none is left waiting."""
    outcome: T | UserError | OSError
    try:
        outcome = action()
    except (UserError, OSError) as error:
        outcome = error
    results = []
    for each in gather_from_ranks(outcome):
        if isinstance(each, UserError | OSError):
            raise each
        results.append(each)
    return results


def on_first_rank(action: Callable[[], T]) -> T:
    """Runs `action` on rank 0 alone, and gives every rank its result or its error."""
    results: list[Any] = on_every_rank(lambda: action() if rank() == 0 else None)
    return results[0]
