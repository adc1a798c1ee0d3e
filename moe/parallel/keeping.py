"""`parallel.keep_unsharded`: gathering weights, and reducing gradients, once for all the micro-batches of a step.

FSDP2 can keep gathered weights for a step, but it frees them after it, and adds up gradients in passes of its own. So
where gradients are kept too, it only shards and validates, and a step computes with plain tensors that never move.
The same goes for experts that are whole on their rank.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from moe.config.layout import ParallelConfig
from moe.experts.fp8.keeping import KeptCasts
from moe.internals import fsdp_paused, own_parameters
from moe.kernels.policy import KernelPolicy
from moe.parallel.dtensor import to_local
from moe.parallel.meshes import Meshes
from moe.parallel.sharding import expert_axis


class Keeper:
    """Of a decoder that `shard_decoder` was given with the same meshes and config."""

    def __init__(
        self,
        decoder: Any,
        meshes: Meshes,
        config: ParallelConfig,
        dtypes: dict[Tensor, torch.dtype],
        kernels: KernelPolicy,
    ) -> None:
        """`dtypes` has what each parameter computes in."""
        self._root, self._keeps_all = decoder, config.keeps_gradients
        every = [layer.experts for layer in decoder.moe_layers()]
        self._experts = [experts for experts in every if self._keeps_all or not isinstance(experts, FSDPModule)]
        self._kept: dict[tuple[nn.Module, str], _Kept] = {}
        for owner in decoder.modules() if self._keeps_all else self._experts:
            is_experts = owner in every
            mesh, ep = (meshes.expert_fsdp, meshes.ep.size() if meshes.ep else 1) if is_experts else (meshes.dense, 1)
            for name, master in owner.named_parameters(recurse=False):
                axis = expert_axis(master.shape, ep, mesh.shape[-1]) if is_experts else 0
                shape = [len(master) // ep, *master.shape[1:]]
                self._kept[owner, name] = kept = _Kept(master, shape, axis, mesh, dtypes[master])
                if kept.sum is not None:
                    kept.weight.register_post_accumulate_grad_hook(functools.partial(move_gradient, kernels, kept.sum))
        self._casts = KeptCasts(decoder.modules() if self._keeps_all else self._experts)

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Around all the passes of a step, which must call `before_last_backward`. Every rank enters it together."""
        for kept in self._kept.values():
            kept.gather()
        with fsdp_paused(self._root) if self._keeps_all else self._fsdp_keeping_weights(), self._installed():
            yield
        for kept in self._kept.values():
            kept.reduce()

    def before_last_backward(self) -> None:
        """In that pass FSDP2 frees each unit's weights, and sums its gradient over the copies of the model."""
        self._root.set_reshard_after_backward(True)
        self.sum_over_copies(True)

    def sum_over_copies(self, wanted: bool) -> None:
        """In the coming backward passes. A unit gets no gradient at all unless its own last pass does so."""
        self._root.set_requires_all_reduce(wanted)

    @contextlib.contextmanager
    def _fsdp_keeping_weights(self) -> Iterator[None]:
        self._root.set_reshard_after_forward(False)
        self._root.set_reshard_after_backward(False)
        self.sum_over_copies(False)
        yield
        self._root.set_reshard_after_forward(True)  # or validation would leave the weights gathered

    @contextlib.contextmanager
    def _installed(self) -> Iterator[None]:
        for (owner, name), kept in self._kept.items():
            own_parameters(owner)[name] = kept.weight
        for experts in self._experts:
            experts.gradient_sums = self._kept[experts, "gate_up_proj"].sum, self._kept[experts, "down_proj"].sum
        try:
            with self._casts.installed():
                yield
        finally:
            for (owner, name), kept in self._kept.items():
                own_parameters(owner)[name] = kept.master
            for experts in self._experts:
                experts.gradient_sums = None, None


class _Kept:
    """A sharded master's weight of `shape`, and the fp32 sum of its gradient.

    The ranks of the mesh's last axis share it along `axis`, and a first axis holds the copies of the model. As in
    FSDP2, their shards are padded to one size. Both collectives work in place.
    """

    def __init__(self, master: Any, shape: list[int], axis: int, mesh: DeviceMesh, dtype: torch.dtype) -> None:
        self.master, self._axis, self._ranks = master, axis, mesh.get_group(mesh.ndim - 1)
        self._copies = mesh.get_group(0) if mesh.ndim > 1 else None
        shard, size = to_local(master.detach()), self._ranks.size()
        padded = [*shape[:axis], math.ceil(shape[axis] / size) * size, *shape[axis + 1 :]]
        self._weights = shard if size == 1 and shard.dtype == dtype else shard.new_zeros(padded, dtype=dtype)
        self.weight = nn.Parameter(self._weights[: shape[0]], master.requires_grad)
        self._sums = shard.new_zeros(padded, dtype=torch.float32) if master.requires_grad else None
        self.sum = None if self._sums is None else self._sums[: shape[0]]
        self._gradient: DTensor | None = None

    @torch.no_grad()
    def gather(self) -> None:
        """Also empties the sum."""
        by_rank, shard = self._by_rank(self._weights), to_local(self.master)
        staged = by_rank.contiguous()  # a copy only where the experts' rows are sharded
        own = staged[self._ranks.rank()]
        own[: len(shard)].copy_(shard)
        if self._ranks.size() > 1:
            dist.all_gather_into_tensor(staged.view(-1), own.view(-1), group=self._ranks)
            by_rank.copy_(staged)
        if self._sums is not None:
            self._sums.zero_()

    @torch.no_grad()
    def reduce(self) -> None:
        """Gives the master its gradient."""
        if self._sums is None:
            return
        master, by_rank = self.master, self._by_rank(self._sums)
        staged, own = by_rank.contiguous(), self._sums.view(by_rank.shape)[self._ranks.rank()]
        if self._ranks.size() > 1:
            dist.reduce_scatter_tensor(own.view(-1), staged.view(-1), group=self._ranks)
        if self._copies is not None:
            dist.all_reduce(own, group=self._copies)
        if self._gradient is None:  # it never moves, and wrapping it takes the host longer than the collective does
            shard = own[: len(to_local(master))]
            self._gradient = DTensor.from_local(
                shard, master.device_mesh, master.placements, shape=master.shape, stride=master.stride()
            )
        master.grad = self._gradient

    def _by_rank(self, padded: Tensor) -> Tensor:
        """[ranks, *a shard's shape]"""
        return padded.unflatten(self._axis, (self._ranks.size(), -1)).movedim(self._axis, 0)


def move_gradient(kernels: KernelPolicy, total: Tensor, copy: Any) -> None:
    grad, copy.grad = copy.grad, None
    if grad is None:  # the experts' kernels have added it already
        return
    if grad.dtype != total.dtype and kernels.passes(grad):
        from moe.kernels.step.gradients import add_to

        add_to(total, grad)
    else:
        total.add_(grad)
