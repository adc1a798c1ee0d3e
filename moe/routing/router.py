"""The router: gate, score function and top-k."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe.config.layer import RouterConfig, TopKConfig, check_routing
from moe.errors import require
from moe.internals import KeepsBuffersInFp32
from moe.kernels.policy import FUSED, kernel_rule
from moe.kernels.recomputation import kept
from moe.kernels.router.operators import fused_routing
from moe.registry import BIAS_RULES
from moe.routing.balance import z_loss
from moe.routing.choice import ScoredTokens, TokenRouting, choose, weigh
from moe.routing.gate import Gate
from moe.routing.hashing import HashTable
from moe.routing.scores import ranks
from moe.routing.stats import RoutingStats


class Routing(NamedTuple):
    logits: Tensor  # [T, E] fp32
    expert_ids: Tensor  # [T, K] int64; E at padding
    weights: Tensor  # [T, K] fp32; 0 at padding
    stats: RoutingStats


class Router(KeepsBuffersInFp32):
    role, kernels = "router", FUSED
    is_recomputed = False  # set by a block that recomputes it
    selection_bias: Tensor  # [E] fp32, since bf16 would round its small steps away

    def __init__(
        self,
        hidden: int,
        num_experts: int,
        config: RouterConfig,
        topk: TopKConfig,
        gate: str = "matmul",
        table: HashTable | None = None,
    ) -> None:
        """With a `table`, the token's id chooses its experts, and the gate only weighs them."""
        super().__init__()
        check_routing(num_experts, config, topk)
        self.num_experts, self.config, self.topk = num_experts, config, topk
        self.gate = Gate(hidden, num_experts, config.logit_bias, gate)
        self.table = table
        self.register_buffer("selection_bias", torch.zeros(num_experts, dtype=torch.float32))

    def reset_parameters(self) -> None:
        self.selection_bias.zero_()

    def forward(self, hidden: Tensor, mask: Tensor, expert_ids: Tensor | None = None) -> Routing:
        """Routes `hidden` [B, S, H], whose real tokens are true in `mask` [B, S], to `expert_ids` [T, K] if given."""
        return self.route(self.gate(hidden.flatten(0, 1)), mask, expert_ids)

    def route(self, logits: Tensor, mask: Tensor, given_ids: Tensor | None = None) -> Routing:
        """All that follows the gate, from fp32 `logits` [B * S, E]."""
        if given_ids is not None:
            results = self._route_plainly(logits, mask, given_ids.long().masked_fill(~mask.reshape(-1, 1), 0))
        elif self.kernels.router(logits, self.config, self.topk):
            results = fused_routing(logits, self.selection_bias, mask, kernel_rule(self.config, self.topk))
        else:
            chosen = kept(lambda: choose(logits, self.selection_bias, self.config, self.topk), self.is_recomputed)
            results = self._route_plainly(logits, mask, chosen)
        weights, expert_ids, counts, score_sums, z_sums, top_score_sums, tokens = results
        by_sequence = expert_ids.view(*mask.shape, self.topk.k)
        stats = RoutingStats(
            expert_ids=by_sequence,
            dropped=torch.zeros_like(by_sequence, dtype=torch.bool),
            counts=counts,
            score_sums=score_sums,
            z_sums=z_sums,
            top_score_sums=top_score_sums,
            tokens=tokens,
            bytes_sent=tokens.new_zeros(()),
        )
        return Routing(logits, expert_ids, weights, stats)

    def _route_plainly(self, logits: Tensor, mask: Tensor, expert_ids: Tensor) -> tuple[Tensor, ...]:
        batch, length = mask.shape
        padding = ~mask.reshape(-1, 1)
        weights, scores = weigh(logits, expert_ids, self.config)

        expert_ids, weights = expert_ids.masked_fill(padding, self.num_experts), weights.masked_fill(padding, 0)
        slots = expert_ids.view(batch, length * self.topk.k)
        counts = slots.new_zeros(batch, self.num_experts + 1).scatter_add(1, slots, torch.ones_like(slots))
        scores = scores.masked_fill(padding, 0).unflatten(0, mask.shape)
        z_losses = z_loss(TokenRouting(logits, expert_ids, weights, self.config.score))
        z_sums = z_losses.view_as(mask).masked_fill(~mask, 0).sum(1)
        top_score_sums = scores.detach().amax(-1).sum(1)
        if self.table is not None:  # no score can move this load, so the aux loss must not pull on them
            scores = scores.detach()
        return weights, expert_ids, counts[:, :-1], scores.sum(1), z_sums, top_score_sums, mask.sum(1)

    @torch.no_grad()
    def bias_statistic(self, logits: Tensor, mask: Tensor, rule: str) -> Tensor:
        """What that rule declares that it needs, of the tokens of `logits` [T, E] that are true in `mask` [T]."""
        statistic = BIAS_RULES[rule].statistic
        assert statistic is not None
        scores = ranks(self.config.score, logits.detach()).float()
        return statistic(ScoredTokens(scores, self.selection_bias, mask, self.topk, self.kernels))

    @torch.no_grad()
    def moved_bias(self, counts: Tensor, rate: float, rule: str, statistic: Tensor | None = None) -> Tensor:
        """After an optimizer step, from counts [E] and the rule's statistic, summed over micro-batches and ranks."""
        more = () if statistic is None else (statistic,)
        return BIAS_RULES[rule].function(self.selection_bias.clone(), counts, rate, *more).float()

    def update_bias(self, counts: Tensor, rate: float, rule: str = "sign") -> None:
        require(
            BIAS_RULES[rule].statistic is None,
            f"The bias rule {rule} needs more than the counts, which only `moe train` gathers. Use the rule sign.",
        )
        self.selection_bias.copy_(self.moved_bias(counts, rate, rule))
