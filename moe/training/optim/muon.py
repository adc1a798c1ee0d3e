"""Muon: momentum, orthogonalised matrix by matrix, and AdamW for the parameters that are not such matrices.

Shapes: M matrices of R rows and C columns, whose rows are divided among N ranks.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.adamw import adamw

from moe.config.optim import OptimConfig
from moe.parallel.dtensor import to_local

# Keller Jordan's quintic. It leaves singular values near 1, not at 1, in exchange for lifting small ones quickly.
_QUINTIC = (3.4445, -4.7750, 2.0315)


def orthogonalize(matrices: Tensor, steps: int) -> Tensor:
    """[M, R, C] -> the same singular vectors with singular values near 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:  # the Gram matrix of the shorter side is cheaper
        return orthogonalize(matrices.mT, steps).mT
    a, b, c = _QUINTIC
    # Row by row, because a CPU adds up a long fp32 vector with an error that the iteration would magnify.
    norms = matrices.norm(dim=2, keepdim=True).norm(dim=1, keepdim=True)
    matrices = matrices / norms.clamp(min=1e-7)
    for _ in range(steps):
        gram = matrices @ matrices.mT
        matrices = torch.baddbmm(matrices, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), matrices, beta=a)
    return matrices


class Muon(torch.optim.Optimizer):
    """A group's `parts` is how many matrices each of its parameters stacks along the rows. With None, it takes AdamW.

    `dtype` is that of the iteration and its messages. Every rank steps together.
    """

    def __init__(self, groups: list[dict[str, Any]], config: OptimConfig, dtype: torch.dtype) -> None:
        super().__init__(groups, {"lr": config.lr, "weight_decay": config.weight_decay, "parts": None})
        self.config, self.dtype = config, dtype
        self.grad_scale: Tensor | None = None  # these two as fused AdamW takes them; see `guard_within_step`
        self.found_inf: Tensor | None = None

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            if group["parts"] is None:
                self._adamw(parameters, group)
            else:
                for batch in _batches(parameters):
                    self._muon(batch, group)
        return loss

    def _muon(self, batch: list[Tensor], group: dict[str, Any]) -> None:
        rows, columns = batch[0].shape[-2:]
        part = (rows // group["parts"], columns)

        def transform(whole: Tensor) -> Tensor:
            return orthogonalize(whole.reshape(-1, *part), self.config.newton_schulz_steps).reshape(whole.shape)

        directions = torch.stack([self._nesterov(parameter).to(self.dtype) for parameter in batch])
        shards, ranks = directions.flatten(0, -3), _row_ranks(batch[0])
        updates = transform(shards) if ranks is None else _on_whole_matrices(transform, shards, rows, ranks)
        # An orthogonal matrix has an RMS of 1 / sqrt(its longer side).
        step_size = group["lr"] * self.config.update_rms * math.sqrt(max(part))
        decay = group["lr"] * group["weight_decay"]
        if self.found_inf is not None:
            decay = decay * (1 - self.found_inf)
            updates.masked_fill_(self.found_inf.bool(), 0)
        for parameter, update in zip(batch, updates.reshape(directions.shape), strict=True):
            to_local(parameter).mul_(1 - decay).sub_(update, alpha=step_size)

    def _nesterov(self, parameter: Any) -> Tensor:
        state, beta = self.state[parameter], self.config.momentum
        if not state:
            state["momentum"] = torch.zeros_like(parameter)
        grad = to_local(parameter.grad)
        if self.grad_scale is not None:
            grad.div_(self.grad_scale)
        return grad.lerp(to_local(state["momentum"]).lerp_(grad, 1 - beta), beta)

    def _adamw(self, parameters: list[Any], group: dict[str, Any]) -> None:
        states = [self.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            if not state:
                state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
                state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
        adamw(
            params=[to_local(parameter) for parameter in parameters],
            grads=[to_local(parameter.grad) for parameter in parameters],
            exp_avgs=[to_local(state["exp_avg"]) for state in states],
            exp_avg_sqs=[to_local(state["exp_avg_sq"]) for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            fused=True,
            grad_scale=self.grad_scale,
            found_inf=self.found_inf,
            amsgrad=False,
            beta1=self.config.betas[0],
            beta2=self.config.betas[1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=self.config.eps,
            maximize=False,
        )


def _row_ranks(parameter: Tensor) -> dist.ProcessGroup | None:
    """The ranks that divide the rows of each matrix. None where a rank's matrices are whole, as its experts may be."""
    if isinstance(parameter, DTensor):
        for axis, placement in enumerate(parameter.placements):
            if placement.is_shard(parameter.ndim - 2) and parameter.device_mesh.size(axis) > 1:
                return parameter.device_mesh.get_group(axis)
    return None


def _batches(parameters: list[Tensor]) -> Iterator[list[Tensor]]:
    """Parameters of one shape, as many at a time as give about one matrix to each of the ranks that share them."""
    alike = defaultdict(list)
    for parameter in parameters:
        alike[parameter.shape].append(parameter)
    for same in alike.values():
        ranks = _row_ranks(same[0])
        size = 1 if ranks is None else max(1, ranks.size() // math.prod(to_local(same[0]).shape[:-2]))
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
