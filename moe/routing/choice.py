"""From logits to experts and weights in plain PyTorch, by whichever parts the config names."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from moe.config.layer import RouterConfig, TopKConfig
from moe.kernels.policy import KernelPolicy
from moe.registry import SELECTIONS
from moe.routing import topk as _  # noqa: F401 - registered now, since torch.compile cannot trace an import
from moe.routing.scores import log_scores, ranks


def choose(logits: Tensor, bias: Tensor | None, router: RouterConfig, topk: TopKConfig) -> Tensor:
    """fp32 logits [T, E] -> expert ids [T, K]. The bias [E] steers this choice and nothing else."""
    scores = ranks(router.score, logits.detach())
    return SELECTIONS[topk.selection].function(scores if bias is None else scores + bias, topk).long().contiguous()


def weigh(logits: Tensor, expert_ids: Tensor, router: RouterConfig) -> tuple[Tensor, Tensor]:
    """The chosen experts' weights [T, K], and all the scores normalised to sum to 1 [T, E]."""
    logs = log_scores(router.score, logits)
    chosen = logs.gather(-1, expert_ids)
    weights = chosen.softmax(-1) if router.weights_sum_to_one else chosen.exp()
    return weights * router.scale, logs.softmax(-1)


class ScoredTokens(NamedTuple):
    """What one layer chose from for T tokens, as a bias rule's statistic receives it. Nothing has a gradient."""

    scores: Tensor  # [T, E] fp32: what the selection compares, before the bias is added
    bias: Tensor  # [E]
    mask: Tensor  # [T] bool: false at padding
    topk: TopKConfig
    kernels: KernelPolicy


class TokenRouting:
    """One layer's routing of T tokens, as a registered loss receives it. Padding holds harmless values."""

    def __init__(self, logits: Tensor, expert_ids: Tensor, weights: Tensor, score: str) -> None:
        self.logits = logits  # [T, E] fp32
        self._expert_ids, self._weights, self._score = expert_ids, weights, score

    @functools.cached_property
    def scores(self) -> Tensor:
        """[T, E], summing to 1, without the selection bias."""
        return log_scores(self._score, self.logits).softmax(-1)

    @property
    def expert_ids(self) -> Tensor:
        """[T, K], before any capacity limit."""
        first_experts = torch.arange(self._weights.shape[1], device=self.logits.device)
        return torch.where(self._padding, first_experts, self._expert_ids)

    @property
    def weights(self) -> Tensor:
        """[T, K]"""
        return self._weights.masked_fill(self._padding, 1 / self._weights.shape[1])

    @property
    def mask(self) -> Tensor:
        """[T]: false at padding."""
        return ~self._padding[:, 0]

    @property
    def _padding(self) -> Tensor:
        return self._expert_ids >= self.logits.shape[1]
