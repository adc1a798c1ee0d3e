"""The router: gate, score function and top-k."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from moe.config.layer import RouterConfig, TopKConfig, check_routing
from moe.kernels.policy import fuses, kernel_rule
from moe.kernels.router.operators import fused_routing
from moe.registry import SELECTIONS
from moe.routing.balance import bias_direction
from moe.routing.gate import Gate
from moe.routing.scores import log_scores, ranks
from moe.routing.stats import RoutingStats


class Routing(NamedTuple):
    expert_ids: Tensor  # [T, K] int64; E at padding
    weights: Tensor  # [T, K] fp32; 0 at padding
    stats: RoutingStats


def choose(logits: Tensor, bias: Tensor | None, router: RouterConfig, topk: TopKConfig) -> Tensor:
    """fp32 logits [T, E] -> expert ids [T, K]. The bias [E] steers this choice and nothing else."""
    scores = ranks(router.score, logits.detach())
    return SELECTIONS[topk.selection].function(scores if bias is None else scores + bias, topk)


def weigh(logits: Tensor, expert_ids: Tensor, router: RouterConfig) -> tuple[Tensor, Tensor]:
    """The chosen experts' weights [T, K], and all the scores normalised to sum to 1 [T, E]."""
    logs = log_scores(router.score, logits)
    chosen = logs.gather(-1, expert_ids)
    weights = chosen.softmax(-1) if router.weights_sum_to_one else chosen.exp()
    return weights * router.scale, logs.softmax(-1)


class Router(nn.Module):
    selection_bias: Tensor  # [E] fp32

    def __init__(
        self,
        hidden: int,
        num_experts: int,
        config: RouterConfig,
        topk: TopKConfig,
        gate: str = "matmul",
        fuse: bool = True,
    ) -> None:
        """Without `fuse`, the gate and the routing are plain PyTorch on every device."""
        super().__init__()
        check_routing(num_experts, config, topk)
        self.num_experts, self.config, self.topk, self.fuse = num_experts, config, topk, fuse
        self.gate = Gate(hidden, num_experts, config.logit_bias, gate, fuse)
        self.register_buffer("selection_bias", torch.zeros(num_experts, dtype=torch.float32))

    def forward(self, hidden: Tensor, mask: Tensor) -> Routing:
        """Routes `hidden` [B, S, H], whose real tokens are true in `mask` [B, S]."""
        return self.route(self.gate(hidden.flatten(0, 1)), mask)

    def route(self, logits: Tensor, mask: Tensor) -> Routing:
        """All that follows the gate, from fp32 `logits` [B * S, E]."""
        if self.fuse and fuses("router", logits.device, logits.dtype, self.config.score):
            results = fused_routing(logits, self.selection_bias, mask, kernel_rule(self.config, self.topk))
        else:
            results = self._route_plainly(logits, mask)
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
        return Routing(expert_ids, weights, stats)

    def _route_plainly(self, logits: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
        batch, length = mask.shape
        padding = ~mask.reshape(-1, 1)
        expert_ids = self.select(logits)
        weights, scores = weigh(logits, expert_ids, self.config)

        expert_ids = expert_ids.masked_fill(padding, self.num_experts)
        slots = expert_ids.view(batch, length * self.topk.k)
        counts = slots.new_zeros(batch, self.num_experts + 1).scatter_add(1, slots, torch.ones_like(slots))
        scores = scores.masked_fill(padding, 0).unflatten(0, mask.shape)
        z_sums = logits.logsumexp(-1).square().view_as(mask).masked_fill(~mask, 0).sum(1)
        top_score_sums = scores.detach().amax(-1).sum(1)
        weights = weights.masked_fill(padding, 0)
        return weights, expert_ids, counts[:, :-1], scores.sum(1), z_sums, top_score_sums, mask.sum(1)

    def select(self, logits: Tensor) -> Tensor:
        """The plain router's choice. The fused one never calls this, so whoever replaces it must turn `fuse` off."""
        return choose(logits, self.selection_bias, self.config, self.topk)

    @torch.no_grad()
    def update_bias(self, counts: Tensor, rate: float) -> None:
        """Call once per optimizer step, with counts [E] summed over its micro-batches and ranks."""
        self.selection_bias.add_(bias_direction(counts), alpha=rate)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        # `.to(torch.bfloat16)` must not reach the bias: bf16 would round its small steps away.
        bias = self.selection_bias
        super()._apply(fn, *args, **kwargs)
        if self.selection_bias.dtype != torch.float32:
            self.selection_bias = bias.to(self.selection_bias.device)
        return self
