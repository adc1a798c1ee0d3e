"""What a router saw in one forward pass. Returned, never accumulated, so that recomputation cannot count twice."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moe.errors import require_choice
from moe.routing.balance import aux_loss_sum


def among_layers(own: Tensor, before: int, layers: int) -> Tensor:
    """[some layers, ...] -> [layers, ...]"""
    return own if len(own) == layers else F.pad(own, (*[0, 0] * (own.ndim - 1), before, layers - before - len(own)))


class RoutingStats(NamedTuple):
    """Sums over each sequence's tokens, without padding. `stack` adds a leading axis L to every field."""

    expert_ids: Tensor  # [B, S, K] int64; E at padding
    dropped: Tensor  # [B, S, K] bool: slots that a capacity limit then refused
    counts: Tensor  # [B, E] int64: slots that chose each expert, dropped ones included
    score_sums: Tensor  # [B, E] fp32: scores normalised over all experts
    z_sums: Tensor  # [B] fp32: logsumexp(logits) squared
    top_score_sums: Tensor  # [B] fp32, without a gradient: each token's largest normalised score
    tokens: Tensor  # [B] int64
    bytes_sent: Tensor  # [] int64: hidden states dispatched to other ranks

    @staticmethod
    def stack(layers: Sequence["RoutingStats"]) -> "RoutingStats":
        return RoutingStats(*(torch.stack(field) for field in zip(*layers, strict=True)))

    @staticmethod
    def of_no_layer(tokens: Tensor, experts: int, k: int) -> "RoutingStats":
        """What `stack` would give for a dense model that is given `tokens` [B, S]."""
        by_slot, by_row = tokens.new_zeros(0, *tokens.shape, k), tokens.new_zeros(0, len(tokens))
        counts, sums = tokens.new_zeros(0, len(tokens), experts), by_row.float()
        return RoutingStats(by_slot, by_slot.bool(), counts, counts.float(), sums, sums, by_row, tokens.new_zeros(0))

    def among(self, before: int, layers: int) -> "RoutingStats":
        """Of stacked ones that follow `before` of a model's `layers`. The other layers get zeros."""
        return RoutingStats(*(among_layers(field, before, layers) for field in self))

    def updated(self, **fields: Tensor) -> "RoutingStats":
        """`_replace`, whose result torch 2.11 cannot return from a compiled graph."""
        return RoutingStats(*(fields.get(name, value) for name, value in zip(self._fields, self, strict=True)))

    def aux_loss(self, scope: str = "micro_batch") -> Tensor:
        """`E * sum_i(f_i * P_i)`, 1 when balanced: over all the tokens, or per `sequence` and averaged by length."""
        require_choice("scope", scope, ("micro_batch", "sequence"))
        if scope == "sequence":
            return self._per_token(aux_loss_sum(self.counts, self.score_sums).sum(-1))
        return self._per_token(aux_loss_sum(self.counts.sum(-2), self.score_sums.sum(-2)))

    def z_loss(self) -> Tensor:
        """The mean over tokens of logsumexp(logits) squared."""
        return self._per_token(self.z_sums.sum(-1))

    def _per_token(self, total: Tensor) -> Tensor:
        return total / self.tokens.sum(-1).clamp(min=1)
