"""The MoE layer: router, dispatcher, routed experts and shared experts."""

import math

import torch
from torch import Tensor, nn

from moe.config.layer import BackendConfig, MoEConfig, RouterConfig, TopKConfig
from moe.errors import UserError
from moe.experts.backend import compute_dtype
from moe.experts.module import Experts
from moe.model.mlp import MLP
from moe.parallel.dispatch import Dispatcher, LocalDispatcher
from moe.routing.capacity import expert_capacity, over_capacity
from moe.routing.router import Router
from moe.routing.stats import RoutingStats


class MoELayer(nn.Module):
    """A Mixture-of-Experts replacement for a transformer's MLP.

    >>> layer = MoELayer(64, 32, moe=MoEConfig(num_experts=8), topk=TopKConfig(k=2))
    >>> output, stats = layer(torch.randn(2, 16, 64))
    >>> loss = output.square().mean() + 0.01 * stats.aux_loss()
    """

    def __init__(
        self,
        hidden: int,
        expert_width: int,
        *,
        moe: MoEConfig,
        topk: TopKConfig,
        router: RouterConfig | None = None,
        backend: str | BackendConfig = "auto",
    ) -> None:
        super().__init__()
        self.config = moe
        backend = BackendConfig(name=backend) if isinstance(backend, str) else backend
        fuse = backend.fuses_the_rest
        self.router = Router(hidden, moe.num_experts, router or RouterConfig(), topk, backend.gate, fuse)
        self.experts = Experts(hidden, expert_width, moe, backend)
        shared_width = moe.num_shared * expert_width
        self.shared_experts = MLP(hidden, shared_width, self.experts.activation) if shared_width else None
        self.dispatcher: Dispatcher = LocalDispatcher(moe.num_experts)

    def forward(self, hidden: Tensor, mask: Tensor | None = None) -> tuple[Tensor, RoutingStats]:
        """`hidden` is [B, S, H], or [T, H] for one sequence. `mask` [B, S] or [T] is false at padding.

        Padding reaches no routed expert and no statistic. The call changes nothing in the layer.
        """
        if mask is None:
            mask = hidden.new_ones(hidden.shape[:-1], dtype=torch.bool)
        if hidden.ndim < 2 or hidden.shape[-1] != self.experts.hidden or mask.shape != hidden.shape[:-1]:
            raise UserError(
                f"Expected hidden states [B, S, {self.experts.hidden}] and a mask [B, S], "
                f"but got {list(hidden.shape)} and {list(mask.shape)}."
            )
        tokens = hidden.flatten(0, -2)
        sequences = (math.prod(hidden.shape[:-2]), hidden.shape[-2])
        expert_ids, weights, stats = self.router(tokens.unflatten(0, sequences), mask.bool().reshape(sequences))
        capacity = expert_capacity(len(tokens), self.router.topk.k, self.config)
        if capacity is not None:
            dropped = self._drop(expert_ids, weights, capacity)
            expert_ids = expert_ids.masked_fill(dropped, self.config.num_experts)
            stats = stats.updated(dropped=dropped.view_as(stats.dropped))

        pad_to = capacity if self.config.pad_to_capacity else None
        transfer = self.dispatcher.dispatch(tokens.to(compute_dtype(tokens)), expert_ids, weights, pad_to)
        shared = None if self.shared_experts is None else self.shared_experts(tokens)  # while the tokens travel
        output = transfer.finish(self.experts)
        if shared is not None:
            output = output + shared
        return output.view_as(hidden), stats.updated(bytes_sent=stats.bytes_sent + transfer.bytes_sent)

    def _drop(self, expert_ids: Tensor, weights: Tensor, capacity: int) -> Tensor:
        return over_capacity(expert_ids, weights, capacity, self.config)

    def update_bias(self, counts: Tensor, rate: float) -> None:
        """Moves the selection bias by `rate` against the load.

        Call it once per optimizer step, with `stats.counts.sum(0)` [E] summed over the step's micro-batches and ranks.
        """
        self.router.update_bias(counts, rate)
