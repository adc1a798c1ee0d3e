"""The MoE layer: router, dispatcher, routed experts and shared experts."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from moe.config.layer import BackendConfig, MoEConfig, RouterConfig, TopKConfig
from moe.config.trainer import FP8_MIN_WIDTH
from moe.errors import UserError, require_choice
from moe.experts.backend import compute_dtype
from moe.experts.module import Experts
from moe.internals import is_inside_custom_function
from moe.kernels.policy import policy_for
from moe.kernels.recomputation import kept
from moe.model.fp8.transform import use_fp8, warn_if_narrow
from moe.model.mlp import MLP
from moe.model.roles import with_role
from moe.parallel.dispatch import Dispatcher, LocalDispatcher
from moe.routing.capacity import expert_capacity, over_capacity
from moe.routing.hashing import HashTable
from moe.routing.replay import check_expert_ids
from moe.routing.router import Router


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
        table: HashTable | None = None,
        precision: str = "auto",
    ) -> None:
        """It computes in its input's dtype, or autocast's. `precision="fp8"` casts the experts' operands from there."""
        super().__init__()
        require_choice("precision", precision, ("auto", "fp8"))
        self.config = moe
        backend = BackendConfig(name=backend) if isinstance(backend, str) else backend
        self.router = Router(hidden, moe.num_experts, router or RouterConfig(), topk, backend.gate, table)
        self.experts = Experts(hidden, expert_width, moe, backend)
        self.shared_experts = None
        if width := moe.shared_size(expert_width):
            self.shared_experts = with_role("shared_experts", MLP(hidden, width, self.experts.activation))
        self.shared_gate = with_role("shared_experts", nn.Linear(hidden, 1, bias=False)) if moe.shared_gate else None
        self.dispatcher: Dispatcher = LocalDispatcher(moe.num_experts)
        if precision == "fp8":
            warn_if_narrow(hidden, expert_width)
            use_fp8(self, FP8_MIN_WIDTH)
        policy_for(backend.name).apply_to(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "shared_gate"):  # pickled whole by version 0.1
            self.shared_gate = self.router.table = None

    def forward(
        self,
        hidden: Tensor,
        mask: Tensor | None = None,
        *,
        expert_ids: Tensor | None = None,
        dropped: Tensor | None = None,
        token_ids: Tensor | None = None,
        with_routing: bool = False,
    ) -> tuple[Any, ...]:
        """The output and the `RoutingStats`, and `with_routing` the logits [T, E] and the weights [T, K] after them.

        `hidden` is [B, S, H], or [T, H] for one sequence. `mask` [B, S] or [T] is false at padding, which affects
        nothing, whatever it holds, and comes out as zeros. `expert_ids` and `dropped` [B, S, K] replay the fields of an
        earlier call's statistics. A layer with a table needs `token_ids` [B, S]. The call changes nothing in the layer.
        """
        self._check(hidden, mask, expert_ids, dropped)
        tokens, sequences = hidden.flatten(0, -2), (math.prod(hidden.shape[:-2]), hidden.shape[-2])
        if mask is None:
            real, padding = tokens.new_ones(sequences, dtype=torch.bool), None
        else:
            real = mask.bool().reshape(sequences)
            padding = ~real.reshape(-1, 1)
            tokens = tokens.masked_fill(padding, 0)  # a gradient of 0 times NaN would be NaN
        given_ids = self._given_ids(expert_ids, token_ids, real.flatten())
        logits, ids, weights, stats = self.router(tokens.unflatten(0, sequences), real, given_ids)

        capacity = expert_capacity(len(tokens), self.router.topk.k, self.config)
        if dropped is None and capacity is not None:
            dropped = kept(lambda: over_capacity(ids, weights, capacity, self.config), self.router.is_recomputed)
        if dropped is not None:
            ids = ids.masked_fill(dropped.reshape(ids.shape), self.config.num_experts)
            stats = stats.updated(dropped=dropped.reshape(stats.dropped.shape))

        pad_to = capacity if self.config.pad_to_capacity else None
        transfer = self.dispatcher.dispatch(tokens.to(compute_dtype(tokens)), ids, weights, pad_to)
        shared = None if self.shared_experts is None else self.shared_experts(tokens)  # while the tokens travel
        output = transfer.finish(self.experts)
        if shared is not None:
            output = output + (shared if self.shared_gate is None else shared * self.shared_gate(tokens).sigmoid())
        if padding is not None:
            output = output.masked_fill(padding, 0)
        results = output.view_as(hidden), stats.updated(bytes_sent=stats.bytes_sent + transfer.bytes_sent)
        return (*results, logits, weights) if with_routing else results

    def _given_ids(self, expert_ids: Tensor | None, token_ids: Tensor | None, real: Tensor) -> Tensor | None:
        """[T, K], unless the router is to choose."""
        if expert_ids is not None:
            check_expert_ids(expert_ids.flatten(0, -2), real, self.config.num_experts)
            return expert_ids.flatten(0, -2)
        if self.router.table is None:
            return None
        if token_ids is None:
            raise UserError("This layer routes by a table of token ids. Pass token_ids, or expert_ids.")
        return self.router.table(token_ids.flatten().masked_fill(~real, 0))

    def _check(self, hidden: Tensor, mask: Tensor | None, *by_slot: Tensor | None) -> None:
        gate, positions = self.router.gate, hidden.shape[:-1]
        if hidden.ndim < 2 or hidden.shape[-1] != gate.in_features or (mask is not None and mask.shape != positions):
            raise UserError(
                f"Expected hidden states [B, S, {gate.in_features}] and a mask [B, S], "
                f"but got {list(hidden.shape)} and {list(positions if mask is None else mask.shape)}."
            )
        for given in by_slot:
            if given is not None and not _has_slots(given, positions, self.router.topk.k):
                expected = [*positions, self.router.topk.k]
                raise UserError(f"Expected expert_ids and dropped of {expected}, but got {list(given.shape)}.")
        if not torch.compiler.is_compiling() and self.training and is_inside_custom_function():
            warnings.warn(
                "MoELayer is running inside a reentrant checkpoint, so the statistics that it returns have no "
                "gradient, and a loss made from them outside it trains nothing. Pass use_reentrant=False.",
                stacklevel=1,  # one location, so that a model of many layers warns once
            )

    def update_bias(self, counts: Tensor, rate: float, rule: str = "sign") -> None:
        """Moves the selection bias by `rate` against the load.

        Call it once per optimizer step, with `stats.counts.sum(0)` [E] summed over the step's micro-batches and ranks.
        """
        self.router.update_bias(counts, rate, rule)


def _has_slots(given: Tensor, positions: torch.Size, k: int) -> bool:
    """As the hidden states have them, or as the statistics do. The compiler finds no symbolic shape `in` a tuple."""
    return given.shape == (*positions, k) or given.shape == (math.prod(positions[:-1]), positions[-1], k)
