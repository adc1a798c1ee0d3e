"""Moving rows between token order and the order of their destinations (experts or ranks), with no host sync.

`spread` and `collect` are each other's gradient. Both only gather, so they are bit-for-bit repeatable on a GPU.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Permutation(NamedTuple):
    """The T * K slots sorted by destination, then by token. Sentinels come last."""

    slots: Tensor  # [R]: the flat slot in each row
    destinations: Tensor  # [R]
    ends: Tensor  # [destinations] int32: the row at which each one's run ends
    rows: Tensor  # [T, K]: the row of each slot
    live: Tensor  # [T, K]: false at sentinels

    @property
    def tokens(self) -> Tensor:
        """[R]: the token in each row."""
        return self.slots // self.rows.shape[1]

    def trimmed(self, max_rows: int | None) -> "Permutation":
        """Without the rows past `max_rows`, which must all be sentinels."""
        return self._replace(slots=self.slots[:max_rows], destinations=self.destinations[:max_rows])


def sort_slots(ids: Tensor, num_destinations: int) -> Permutation:
    """Sorts destination ids [T, K]. One at or above `num_destinations` is a sentinel."""
    destinations, slots = ids.flatten().int().sort(stable=True)
    bounds = torch.arange(num_destinations, dtype=torch.int32, device=ids.device)
    ends = torch.searchsorted(destinations, bounds, right=True, out_int32=True)
    rows = torch.empty_like(slots).scatter(0, slots, torch.arange(len(slots), device=ids.device))
    return Permutation(slots, destinations, ends, rows.view_as(ids), ids < num_destinations)


def pad_slots(live: Tensor, size: int) -> Permutation:
    """`size` rows for each destination, whatever the routing. Slot d of a token goes to destination d if `live` [T, D].

    No destination may have more live slots than `size`. Its spare rows hold tokens that it does not need.
    """
    destinations = torch.arange(live.shape[1], device=live.device)
    tokens = (~live).T.int().argsort(dim=1, stable=True)[:, :size]  # [D, size], the live ones first
    slots = (tokens * len(destinations) + destinations[:, None]).flatten()
    rows = destinations * size + live.cumsum(0) - 1
    return Permutation(slots, slots % len(destinations), (destinations.int() + 1) * size, rows, live)


def spread(values: Tensor, permutation: Permutation) -> Tensor:
    """[T, H] -> [R, H]: a copy of its token for every row. The gradient of sentinel rows is never used."""
    return _Spread.apply(values, permutation.tokens, permutation.rows, permutation.live)


def collect(values: Tensor, permutation: Permutation) -> Tensor:
    """[R, H] -> [T, H]: the sum of each token's rows. Sentinel rows may hold anything, NaN included."""
    return _Collect.apply(values, permutation.tokens, permutation.rows, permutation.live)


def _sum_rows(values: Tensor, rows: Tensor, live: Tensor) -> Tensor:
    if len(values) == 0:
        return values.new_zeros(len(rows), values.shape[1])
    gathered = values.index_select(0, (rows * live).flatten()).unflatten(0, rows.shape)  # [T, K, H]
    return gathered.masked_fill_(~live[..., None], 0).sum(1, dtype=values.dtype)


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, tokens: Tensor, rows: Tensor, live: Tensor) -> Tensor:
        ctx.save_for_backward(rows, live)
        return values.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _sum_rows(grad, *ctx.saved_tensors), None, None, None


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, tokens: Tensor, rows: Tensor, live: Tensor) -> Tensor:
        ctx.save_for_backward(tokens)
        return _sum_rows(values, rows, live)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad.index_select(0, *ctx.saved_tensors), None, None, None
