"""Muon: momentum, orthogonalised matrix by matrix, and AdamW for the parameters that are not such matrices.

Shapes: M matrices of R rows and C columns, whose rows are divided among N ranks.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from moe.kernels.policy import PLAIN, KernelPolicy
from moe.parallel.dtensor import to_local
from moe.registry import register_optimizer
from moe.training.optim.adamw import AdamW

# Keller Jordan's quintic. It leaves singular values near 1, not at 1, in exchange for lifting small ones quickly.
_QUINTIC = (3.4445, -4.7750, 2.0315)
# Small parameters of one shape are iterated together, up to this many elements, so that each product fills a GPU.
_BATCH_ELEMENTS = 2**26


def orthogonalize(matrices: Tensor, steps: int, kernels: KernelPolicy = PLAIN) -> Tensor:
    """[M, R, C] -> the same singular vectors with singular values near 1, by Newton-Schulz iteration."""
    # Row by row, because a CPU adds up a long fp32 vector with an error that the iteration would magnify.
    norms = matrices.norm(dim=2, keepdim=True).norm(dim=1, keepdim=True)
    matrices = matrices / norms.clamp(min=1e-7)
    iterate = _iterate_fused if kernels.products(matrices) else _iterate_plainly
    tall = matrices.shape[1] > matrices.shape[2]  # the Gram matrix of the shorter side is cheaper
    wide = matrices.mT if tall else matrices
    for _ in range(steps):
        wide = iterate(wide)
    return wide.mT if tall else wide


def _iterate_plainly(wide: Tensor) -> Tensor:
    (a, b, c), gram = _QUINTIC, wide @ wide.mT
    return torch.baddbmm(wide, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), wide, beta=a)


def _iterate_fused(wide: Tensor) -> Tensor:
    """The result lies in memory as the input does, so that a tall matrix is never transposed."""
    from moe.kernels.step.muon import symmetric_product

    polynomial = symmetric_product(symmetric_product(wide), _QUINTIC)
    return polynomial @ wide if wide.is_contiguous() else (wide.mT @ polynomial).mT


def takes_muon(role: str, matrices: int) -> bool:
    return matrices > 0 and role not in ("embedding", "head", "router")


@register_optimizer("muon", fused=True)
class Muon(AdamW):
    """The iteration and its messages are in `dtype`. Every rank steps together."""

    def first_state(self, weight: Tensor, group: dict[str, Any]) -> dict[str, Tensor]:
        if takes_muon(group["role"], group["matrices"]):
            return {"momentum": torch.zeros_like(weight)}
        return super().first_state(weight, group)

    def update(self, weights: Sequence[Any], group: dict[str, Any]) -> None:
        if not takes_muon(group["role"], group["matrices"]):
            super().update(weights, group)
            return
        for batch in _batches(weights):
            self._update_batch(batch, group)

    def _update_batch(self, batch: list[Tensor], group: dict[str, Any]) -> None:
        rows, columns = batch[0].shape[-2:]
        part, steps = (rows // group["matrices"], columns), self.config.newton_schulz_steps

        def transform(whole: Tensor) -> Tensor:
            return orthogonalize(whole.reshape(-1, *part), steps, self.kernels).reshape(whole.shape)

        first = to_local(batch[0])
        directions = first.new_empty(len(batch), *first.shape, dtype=self.dtype)
        for weight, direction in zip(batch, directions, strict=True):
            self._fill_direction(direction, weight)
        shards, ranks = directions.flatten(0, -3), _row_ranks(batch[0])
        updates = transform(shards) if ranks is None else _on_whole_matrices(transform, shards, rows, ranks)
        # An orthogonal matrix has an RMS of 1 / sqrt(its longer side).
        step_size = group["lr"] * self.config.update_rms * math.sqrt(max(part))
        for weight, update in zip(batch, updates.reshape(directions.shape), strict=True):
            self._descend(weight, update, step_size, group["lr"] * group["weight_decay"])

    def _fill_direction(self, direction: Tensor, weight: Any) -> None:
        """Nesterov's."""
        momentum, beta = to_local(self.state[weight]["momentum"]), self.config.momentum
        if self.uses_kernels(weight):
            from moe.kernels.step.muon import fill_direction

            fill_direction(direction, momentum, weight.grad, self.divisor, beta)
            return
        grad = to_local(weight.grad).float()
        if self.divisor is not None:
            grad.div_(self.divisor)
        direction.copy_(grad.lerp(momentum.lerp_(grad, 1 - beta), beta))

    def _descend(self, weight: Tensor, update: Tensor, step_size: float, decay: Any) -> None:
        if self.uses_kernels(weight):
            from moe.kernels.step.muon import descend

            descend(weight, self.copies[weight], update, self.skip, step_size, decay)
            return
        if self.skip is not None:
            decay = decay * (1 - self.skip)
            update.masked_fill_(self.skip.bool(), 0)
        to_local(weight).mul_(1 - decay).sub_(update, alpha=step_size)


def _row_ranks(parameter: Tensor) -> dist.ProcessGroup | None:
    """The ranks that divide the rows of each matrix. None where a rank's matrices are whole, as its experts may be."""
    if isinstance(parameter, DTensor):
        for axis, placement in enumerate(parameter.placements):
            if placement.is_shard(parameter.ndim - 2) and parameter.device_mesh.size(axis) > 1:
                return parameter.device_mesh.get_group(axis)
    return None


def batch_size(elements: int, on_cpu: bool) -> int:
    """Of parameters whose matrices are whole. A CPU does better with one at a time, which stays in its cache."""
    return 1 if on_cpu else max(1, _BATCH_ELEMENTS // max(elements, 1))


def _batches(parameters: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Parameters of one shape. Where ranks share their rows, as many at a time as give about one matrix to each."""
    alike = defaultdict(list)
    for parameter in parameters:
        alike[parameter.shape].append(parameter)
    for same in alike.values():
        ranks = _row_ranks(same[0])
        if ranks is None:
            size = batch_size(to_local(same[0]).numel(), same[0].is_cpu)
        else:
            size = max(1, ranks.size() // math.prod(to_local(same[0]).shape[:-2]))
        yield from (same[start : start + size] for start in range(0, len(same), size))


def _on_whole_matrices(
    transform: Callable[[Tensor], Tensor], shards: Tensor, rows: int, ranks: dist.ProcessGroup
) -> Tensor:
    """Takes and returns this rank's rows [M, about R / N, C]. Each matrix is assembled and transformed on one rank."""

    def exchange(outgoing: Tensor) -> Tensor:
        incoming = outgoing.new_empty(outgoing.shape)
        dist.all_to_all_single(incoming, outgoing.contiguous(), group=ranks)
        return incoming

    (count, own_rows, _), size = shards.shape, ranks.size()
    height = math.ceil(rows / size)  # of every shard but the last ones, which may be shorter or empty
    padded = F.pad(shards, (0, 0, 0, height - own_rows, 0, -count % size))
    whole = exchange(padded.unflatten(0, (size, -1))).transpose(0, 1).flatten(1, 2)  # [M / N, N * height, C]
    whole[:, :rows] = transform(whole[:, :rows])
    return exchange(whole.unflatten(1, (size, height)).transpose(0, 1)).flatten(0, 1)[:count, :own_rows]
