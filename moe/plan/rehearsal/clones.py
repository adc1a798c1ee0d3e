"""A world in which every other rank is a clone of this one, so that a collective is a local copy of the right size."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from moe.config.trainer import TrainerConfig
from moe.parallel.collectives import CLONES
from moe.plan.rehearsal.internals import PythonGroup, finished_work
from moe.plan.traffic import Traffic


@contextlib.contextmanager
def among_clones(trainer: TrainerConfig, traffic: Traffic, rank: int = 0) -> Iterator[None]:
    """Makes this process that rank, which must be the first of a stage. What it would send is added to `traffic`."""

    def create(options: Any, _: Any) -> _Clones:
        return _Clones(options.group_rank, options.global_ranks_in_group or range(options.group_size), traffic)

    dist.Backend.register_backend(CLONES, create, extended_api=True, devices=["cpu", "cuda", "npu"])
    place = {
        "RANK": str(rank),
        "LOCAL_RANK": "0",
        "GROUP_RANK": str(rank // trainer.devices),
        "WORLD_SIZE": str(trainer.world_size),
    }
    with mock.patch.dict(os.environ, place), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Set timeout is now only supported")
        dist.init_process_group(CLONES, store=dist.HashStore(), rank=rank, world_size=trainer.world_size)
        try:
            yield
        finally:
            dist.destroy_process_group()


def _repeat(copies: Tensor, part: Tensor) -> None:
    """Into each row. PyTorch broadcasts an element at a time, so only wide elements go at the memory's speed."""
    part = part.flatten()
    if part.nbytes and not any(number % 16 for number in (part.nbytes, part.data_ptr(), copies.data_ptr())):
        copies, part = copies.view(torch.complex128), part.view(torch.complex128)
    copies.copy_(part)


class _Clones(PythonGroup):
    """Each collective writes all of its output on the caller's stream, and never waits for the device."""

    def __init__(self, own: int, ranks: Sequence[int], traffic: Traffic) -> None:
        super().__init__(own, len(ranks))  # type: ignore[call-arg]
        self._ranks, self._traffic = ranks, traffic

    @torch.no_grad()
    def all_gather_single(self, whole: Tensor, part: Tensor, *_: Any) -> dist.Work:
        self._traffic.add_ring("all_gather", self._ranks, whole.nbytes)
        parts = whole.view(self.size(), part.numel())
        _repeat(parts[int(part.data_ptr() == whole.data_ptr()) :], part)  # its own part may be in place
        return finished_work()

    @torch.no_grad()
    def reduce_scatter_single(self, part: Tensor, whole: Tensor, *_: Any) -> dist.Work:
        """The sum of this rank's parts stands for that of the ranks' first ones, and reads as much memory."""
        self._traffic.add_ring("reduce_scatter", self._ranks, whole.nbytes)
        part.view(-1).copy_(whole.view(self.size(), part.numel()).sum(0))  # `part` may lie in `whole`
        return finished_work()

    @torch.no_grad()
    def allreduce(self, tensors: list[Tensor], options: Any) -> dist.Work:  # type: ignore[override]
        for tensor in tensors:
            self._traffic.add_ring("all_reduce", self._ranks, tensor.nbytes)
            if options.reduceOp == dist.ReduceOp.SUM:
                tensor.mul_(self.size())
        return finished_work()

    @torch.no_grad()
    def all_to_all_single(
        self, arrived: Tensor, rows: Tensor, received: list[int], sent: list[int], *_: Any
    ) -> dist.Work:
        """Every rank sends here what this one sends to itself, so the rows that arrive name this rank's experts."""
        sent = sent or [len(rows) // self.size()] * self.size()
        self._traffic.add_all_to_all(self._ranks, [rows.nbytes * count / max(len(rows), 1) for count in sent])
        if not received or set(received) == {sent[0]}:
            _repeat(arrived.view(self.size(), arrived.numel() // self.size()), rows[: sent[0]])
        else:  # the way back, where the other ranks owe about as many rows as they are given
            arrived[: len(rows)] = rows[: len(arrived)]
            arrived[len(rows) :] = 0
        return finished_work()

    def send(self, tensors: list[Tensor], to: int, *_: Any) -> dist.Work:
        self._traffic.add_send(self._ranks[self.rank()], self._ranks[to], tensors[0].nbytes)
        return finished_work()

    @torch.no_grad()
    def recv(self, tensors: list[Tensor], *_: Any) -> dist.Work:
        """Hidden states and gradients are noise. An integer is the other stages' vote that they know their shapes."""
        tensors[0].normal_() if tensors[0].is_floating_point() else tensors[0].fill_(1)
        return finished_work()

    def allgather(self, lists: list[list[Tensor]], tensors: list[Tensor], *_: Any) -> dist.Work:  # type: ignore[override]
        """Of Python objects, on the host."""
        for copies, tensor in zip(lists, tensors, strict=True):
            for copy in copies:
                copy.copy_(tensor)
        return finished_work()

    def broadcast(self, *_: Any) -> dist.Work:
        return finished_work()

    def barrier(self, *_: Any, **__: Any) -> dist.Work:
        return finished_work()
