"""Dispatchers: they bring tokens to the ranks that hold their experts, and the results back.

`dispatch` only starts the transfer, so that the caller can compute something else before it calls `finish`.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from moe.config.layout import ParallelConfig
from moe.experts.backend import NO_HINTS, Hints
from moe.experts.permutation import Permutation, collect, pad_slots, sort_slots, spread
from moe.parallel.exchange import Collective, start

# torch 2.13 has new names for the two, which 2.11 lacks.
warnings.filterwarnings("ignore", "`torch.distributed.(all_gather_into|reduce_scatter)_tensor` is deprecated")

# (hidden, local expert ids, weights, hints) -> the weighted sum
LocalExperts = Callable[[Tensor, Tensor, Tensor, Hints], Tensor]


class Transfer(Protocol):
    @property
    def bytes_sent(self) -> int:
        """Of hidden states, to other ranks."""

    def finish(self, experts: LocalExperts) -> Tensor:
        """Runs the experts on what arrived, and returns this rank's output [T, H]."""


class _InPlace(NamedTuple):
    finish: Callable[[LocalExperts], Tensor]
    bytes_sent: int = 0


class _UnderWay(NamedTuple):
    # Runs the experts on what arrived, and starts the way back. The function that it returns waits for that.
    compute: Callable[[LocalExperts], Callable[[], Tensor]]
    bytes_sent: int

    @torch.compiler.disable
    def finish(self, experts: LocalExperts) -> Tensor:
        return self.compute(experts)()


class Dispatcher(Protocol):
    def dispatch(self, hidden: Tensor, expert_ids: Tensor, weights: Tensor, pad_to: int | None = None) -> Transfer:
        """Takes this rank's `hidden` [T, H], and ids among all the experts with their `weights`, both [T, K].

        With `pad_to`, no expert has more slots than that, every rank has the same T, and no shape depends on the ids.
        """


def _padded(num_experts: int, capacity: int | None, senders: int = 1) -> Hints:
    return NO_HINTS if capacity is None else Hints(num_experts * senders * capacity, senders * capacity)


class LocalDispatcher:
    """Every expert is here."""

    def __init__(self, num_experts: int) -> None:
        self.num_experts = num_experts

    def dispatch(self, hidden: Tensor, expert_ids: Tensor, weights: Tensor, pad_to: int | None = None) -> Transfer:
        return _InPlace(lambda experts: experts(hidden, expert_ids, weights, _padded(self.num_experts, pad_to)))


class _ShardedDispatcher:
    """Rank r of `group` holds the r-th run of consecutive experts."""

    def __init__(self, group: dist.ProcessGroup, num_experts: int) -> None:
        self.group, self.ranks, self.rank = group, group.size(), group.rank()
        self.local_experts = num_experts // self.ranks

    def _pack(self, expert_ids: Tensor, weights: Tensor) -> Tensor:
        """One fp32 message [T, 2K] for both. Ids are far below 2^24, so they stay exact."""
        return torch.cat([expert_ids.float(), weights], dim=1)

    def _unpack(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Ids among this rank's experts, with the sentinel for the others' experts, and the weights."""
        ids, weights = slots.chunk(2, dim=1)
        ids = ids.detach().long() - self.rank * self.local_experts
        return ids.masked_fill((ids < 0) | (ids > self.local_experts), self.local_experts), weights


class AllToAllDispatcher(_ShardedDispatcher):
    """A token goes once to each rank that holds any of its experts, and that rank returns their weighted sum."""

    @torch.compiler.disable
    def dispatch(self, hidden: Tensor, expert_ids: Tensor, weights: Tensor, pad_to: int | None = None) -> _UnderWay:
        owners = (expert_ids // self.local_experts).clamp(max=self.ranks)
        slots = owners.new_zeros(len(owners), self.ranks + 1).scatter_add(1, owners, torch.ones_like(owners))[:, :-1]
        if pad_to is None:
            order, sent, received, hints = self._agree_on_sizes(slots, expert_ids.shape[1])
        else:
            sent = received = [min(len(hidden), self.local_experts * pad_to)] * self.ranks
            order, hints = pad_slots(slots > 0, sent[0]), _padded(self.local_experts, pad_to, self.ranks)
        there, back = _all_to_all(sent, received, self.group), _all_to_all(received, sent, self.group)
        arrive = start(there, back, spread(hidden, order), spread(self._pack(expert_ids, weights), order))

        def compute(experts: LocalExperts) -> Callable[[], Tensor]:
            rows, row_slots = arrive()
            returned = start(back, there, experts(rows, *self._unpack(row_slots), hints))
            return lambda: collect(returned()[0], order)

        return _UnderWay(compute, (sum(sent) - sent[self.rank]) * hidden.shape[1] * hidden.element_size())

    def _agree_on_sizes(self, slots: Tensor, k: int) -> tuple[Permutation, list[int], list[int], Hints]:
        """From each token's slots on each rank [T, ranks]: the order to send in, and the rows to and from each rank."""
        needed = slots > 0
        visits = torch.where(needed, torch.arange(self.ranks, device=slots.device), self.ranks)
        visits = visits.sort(dim=1).values[:, :k]  # a token visits at most K ranks
        outgoing = torch.stack([needed.sum(0), slots.sum(0)], dim=1)
        incoming = torch.empty_like(outgoing)
        dist.all_to_all_single(incoming, outgoing, group=self.group)
        sent, _, received, received_slots = torch.cat([outgoing, incoming], dim=1).T.tolist()  # the one host sync
        return sort_slots(visits, self.ranks).trimmed(sum(sent)), sent, received, Hints(sum(received_slots))


class AllGatherDispatcher(_ShardedDispatcher):
    """Every rank sees every token. More traffic, but static shapes and no host sync. Ranks must have equal T."""

    @torch.compiler.disable
    def dispatch(self, hidden: Tensor, expert_ids: Tensor, weights: Tensor, pad_to: int | None = None) -> _UnderWay:
        arrive = start(self._gather, self._scatter_sums, hidden, self._pack(expert_ids, weights))

        def compute(experts: LocalExperts) -> Callable[[], Tensor]:
            rows, row_slots = arrive()
            ids, row_weights = self._unpack(row_slots)
            ids, hints = self._fit(ids, pad_to)
            returned = start(self._scatter_sums, self._gather, experts(rows, ids, row_weights, hints))
            return lambda: returned()[0]

        return _UnderWay(compute, (self.ranks - 1) * hidden.numel() * hidden.element_size())

    def _fit(self, ids: Tensor, pad_to: int | None) -> tuple[Tensor, Hints]:
        """The slots to compute, and a bound on their number."""
        return ids, _padded(self.local_experts, pad_to, self.ranks)

    def _gather(self, rows: Tensor) -> tuple[Tensor, Any]:
        gathered = rows.new_empty(self.ranks * len(rows), rows.shape[1])
        return gathered, dist.all_gather_into_tensor(gathered, rows, group=self.group, async_op=True)

    def _scatter_sums(self, rows: Tensor) -> tuple[Tensor, Any]:
        sums = rows.new_empty(len(rows) // self.ranks, rows.shape[1])
        return sums, dist.reduce_scatter_tensor(sums, rows, group=self.group, async_op=True)


class BoundedDispatcher(AllGatherDispatcher):
    """Its experts' buffers hold `max_load` even shares of the slots, where its parent's hold all ranks' slots.

    Only while `trusting` does it keep to that bound, and leave out what exceeds it. Whoever sets that must then read
    `overflowed`, and discard the results if it is true. Otherwise it fetches the number of slots, with a host sync.
    """

    def __init__(self, group: dist.ProcessGroup, num_experts: int, max_load: float) -> None:
        super().__init__(group, num_experts)
        self.max_load, self.trusting = max_load, False
        self.overflowed: Tensor | None = None  # true on the device once any call's slots have exceeded the bound

    def _fit(self, ids: Tensor, pad_to: int | None) -> tuple[Tensor, Hints]:
        if pad_to is not None:  # the capacity is a bound that always holds
            return super()._fit(ids, pad_to)
        bound = slot_bound(ids.numel() // self.ranks, self.ranks, self.max_load)
        so_far = (ids < self.local_experts).flatten().cumsum(0)
        if self.overflowed is not None:
            self.overflowed |= so_far[-1] > bound
        if not self.trusting:
            return ids, Hints(int(so_far[-1]))
        return ids.masked_fill(so_far.view_as(ids) > bound, self.local_experts), Hints(bound)


def slot_bound(own_slots: int, ranks: int, max_load: float) -> int:
    """An even share of all ranks' slots is as many as one rank has."""
    return math.ceil(own_slots * min(max_load, ranks))


DISPATCHERS: dict[str, Callable[[dist.ProcessGroup, int], AllToAllDispatcher | AllGatherDispatcher]] = {
    "all_to_all": AllToAllDispatcher,
    "all_gather": AllGatherDispatcher,
}


class ChunkedDispatcher:
    """Sends the tokens in several chunks, so that one travels while the experts compute on another."""

    def __init__(self, inner: AllToAllDispatcher | AllGatherDispatcher, chunks: int) -> None:
        self.inner, self.chunks = inner, chunks

    @torch.compiler.disable
    def dispatch(self, hidden: Tensor, expert_ids: Tensor, weights: Tensor, pad_to: int | None = None) -> _UnderWay:
        chunks = zip(hidden.chunk(self.chunks), expert_ids.chunk(self.chunks), weights.chunk(self.chunks), strict=True)
        transfers = [self.inner.dispatch(*chunk, pad_to) for chunk in chunks]

        def compute(experts: LocalExperts) -> Callable[[], Tensor]:
            returning = []
            try:
                for transfer in transfers:
                    returning.append(transfer.compute(experts))
            finally:  # a recomputation ends by an exception in the last chunk, with the others under way
                outputs = [wait() for wait in returning]
            return lambda: torch.cat(outputs)

        return _UnderWay(compute, sum(transfer.bytes_sent for transfer in transfers))


def build_dispatcher(config: ParallelConfig, group: dist.ProcessGroup, num_experts: int) -> Dispatcher:
    dispatcher = (
        DISPATCHERS[config.dispatcher](group, num_experts)
        if config.max_load is None
        else BoundedDispatcher(group, num_experts, config.max_load)
    )
    return dispatcher if config.chunks == 1 else ChunkedDispatcher(dispatcher, config.chunks)


def _all_to_all(sent: list[int], received: list[int], group: dist.ProcessGroup) -> Collective:
    def begin(rows: Tensor) -> tuple[Tensor, Any]:
        arrived = rows.new_empty(sum(received), rows.shape[1])
        return arrived, dist.all_to_all_single(arrived, rows, received, sent, group=group, async_op=True)

    return begin
