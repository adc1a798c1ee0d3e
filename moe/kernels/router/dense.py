"""The passes whose results are [T, E] and that sum nothing over tokens. All tensors are contiguous."""

import triton
import triton.language as tl
from torch import Tensor

from moe.kernels.router.rule import Rule
from moe.kernels.router.scores import (
    log_scores,
    logit_gradient,
    normalised_scores,
    rank_scores,
    softmax,
    unscaled_weights,
)
from moe.kernels.router.selection import expert_places, ranked_groups, select, token_layout


def fill_routing(results: tuple[Tensor, ...], logits: Tensor, bias: Tensor | None, rule: Rule) -> None:
    """`results` is the weights, the normalised scores and the routing map."""
    (tokens, num_experts), groups = logits.shape, ranked_groups(rule)
    rows, places, warps = token_layout(num_experts, groups)
    _route_densely[(tokens,)](
        *results, logits, bias, num_experts, num_experts // groups,
        rule.scale, rule.k, groups, rule.keep_groups, rule.group_score_top,
        rule.score, rule.renormalize, rows, places, num_warps=warps, enable_fp_fusion=False,
    )  # fmt: skip


def fill_gradient(
    result: Tensor,
    grads: list[Tensor | None],
    logits: Tensor,
    routing_map: Tensor,
    score: str,
    renormalize: bool,
    scale: float,
) -> None:
    """From the `grads` of the weights and the scores. None is zero."""
    tokens, num_experts = logits.shape
    _, places, warps = token_layout(num_experts)
    _differentiate_densely[(tokens,)](
        result, *grads, logits, routing_map, num_experts, scale,
        score, renormalize, places, num_warps=warps, enable_fp_fusion=False,
    )  # fmt: skip


@triton.jit(do_not_specialize=["k", "groups", "keep_groups", "group_score_top"])
def _route_densely(
    weights: tl.tensor,
    scores: tl.tensor,
    routing_map: tl.tensor,
    all_logits: tl.tensor,
    bias: tl.tensor,
    num_experts: int,
    group_size: int,
    scale: float,
    k: int,
    groups: int,
    keep_groups: int,
    group_score_top: int,
    SCORE: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    PLACES: tl.constexpr,
) -> None:
    experts, exists = expert_places(num_experts, group_size, GROUPS, PLACES)
    row = tl.program_id(0).to(tl.int64) * num_experts + experts
    logits = tl.load(all_logits + row, exists, other=float("-inf"))
    probabilities, peak, log_total = softmax(logits)
    ranks = rank_scores(logits, probabilities, SCORE)
    if bias is not None:
        ranks += tl.load(bias + experts, exists, other=0.0).to(tl.float32)
    _, chosen = select(ranks, experts, exists, k, groups, keep_groups, group_score_top, GROUPS, PLACES, SLOTS=32)

    logs = log_scores(logits, peak, log_total, SCORE)
    tl.store(routing_map + row, chosen, exists)
    tl.store(weights + row, tl.where(chosen, unscaled_weights(logs, chosen, RENORMALIZE) * scale, 0.0), exists)
    tl.store(scores + row, normalised_scores(logs, probabilities, SCORE), exists)


@triton.jit
def _differentiate_densely(
    result: tl.tensor,
    grad_weights: tl.tensor,
    grad_scores: tl.tensor,
    all_logits: tl.tensor,
    routing_map: tl.tensor,
    num_experts: int,
    scale: float,
    SCORE: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    PLACES: tl.constexpr,
) -> None:
    exists = tl.arange(0, PLACES) < num_experts
    row = tl.program_id(0).to(tl.int64) * num_experts + tl.arange(0, PLACES)
    logits = tl.load(all_logits + row, exists, other=float("-inf"))
    chosen = tl.load(routing_map + row, exists, other=0) != 0
    for_weights = tl.zeros((PLACES,), tl.float32)
    if grad_weights is not None:
        for_weights = tl.where(chosen, tl.load(grad_weights + row, exists, other=0.0), 0.0)
    for_scores = tl.zeros((PLACES,), tl.float32)
    if grad_scores is not None:
        for_scores = tl.load(grad_scores + row, exists, other=0.0)
    grad = logit_gradient(logits, chosen, for_weights, for_scores, tl.zeros((), tl.float32), scale, SCORE, RENORMALIZE)
    tl.store(result + row, grad, exists)
