"""The passes that give each token's K ids and weights, and each sequence's statistics. All tensors are contiguous."""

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
from moe.kernels.router.selection import expert_places, ranked_groups, select, slot_places, token_layout
from moe.kernels.support import cdiv

_CHUNK = 16  # tokens per program, all of one sequence
_SUM_ROWS, _SUM_COLUMNS = 256, 16


def fill_routing(results: tuple[Tensor, ...], logits: Tensor, bias: Tensor, mask: Tensor, rule: Rule) -> None:
    """`results` is the weights, the ids and the five statistics."""
    (batch, length), num_experts, groups = mask.shape, logits.shape[1], ranked_groups(rule)
    rows, places, warps = token_layout(num_experts, groups)
    chunks = cdiv(length, _CHUNK)
    # Each chunk's counts [E], score sums [E], z sum, top score sum and tokens. Such small counts are exact in fp32.
    width = 2 * num_experts + 3
    partial = logits.new_empty((batch * chunks, width))
    # Without fused multiply-adds, experts with equal logits round alike whichever threads hold them, and so tie.
    _route[(batch * chunks,)](
        logits, bias, mask, results[0], results[1], partial, length, num_experts, num_experts // groups,
        rule.scale, rule.k, groups, rule.keep_groups, rule.group_score_top,
        rule.score, rule.renormalize, rows, places, slot_places(rule.k), _CHUNK,
        num_warps=warps, enable_fp_fusion=False,
    )  # fmt: skip
    _sum_chunks[(batch, cdiv(width, _SUM_COLUMNS))](partial, *results[2:], chunks, num_experts, _SUM_ROWS, _SUM_COLUMNS)


def fill_gradient(
    result: Tensor,
    grads: list[Tensor | None],
    logits: Tensor,
    expert_ids: Tensor,
    length: int,
    score: str,
    renormalize: bool,
    scale: float,
) -> None:
    """[T, E], from the `grads` of the weights [T, K], the score sums [B, E] and the z sums [B]. None is zero."""
    tokens, num_experts = logits.shape
    _, places, warps = token_layout(num_experts)
    _differentiate[(tokens,)](
        result, *grads, logits, expert_ids, length, num_experts, scale, expert_ids.shape[1],
        score, renormalize, places, num_warps=warps, enable_fp_fusion=False,
    )  # fmt: skip


@triton.jit(
    do_not_specialize=["length", "k", "groups", "keep_groups", "group_score_top"],
    do_not_specialize_on_alignment=["mask"],
)
def _route(
    all_logits: tl.tensor,
    bias: tl.tensor,
    mask: tl.tensor,
    weights: tl.tensor,
    expert_ids: tl.tensor,
    partial: tl.tensor,
    length: int,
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
    SLOTS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    chunks = tl.cdiv(length, CHUNK)
    sequence, start = tl.program_id(0) // chunks, tl.program_id(0) % chunks * CHUNK
    experts, exists = expert_places(num_experts, group_size, GROUPS, PLACES)
    biases = tl.load(bias + experts, exists, other=0.0).to(tl.float32)
    slots = tl.arange(0, SLOTS)

    counts = tl.zeros((GROUPS * PLACES,), tl.float32)
    score_sums = tl.zeros((GROUPS * PLACES,), tl.float32)
    z_sum = 0.0
    top_score_sum = 0.0
    tokens = 0.0
    for position in range(start, tl.minimum(start + CHUNK, length)):
        token = sequence.to(tl.int64) * length + position
        row = all_logits + token * num_experts
        real = tl.load(mask + token) != 0
        logits = tl.load(row + experts, exists, other=float("-inf"))
        probabilities, peak, log_total = softmax(logits)

        ranks = rank_scores(logits, probabilities, SCORE) + biases
        ids, chosen = select(ranks, experts, exists, k, groups, keep_groups, group_score_top, GROUPS, PLACES, SLOTS)
        chosen_logs = log_scores(tl.load(row + ids), peak, log_total, SCORE)
        shares = unscaled_weights(chosen_logs, slots < k, RENORMALIZE)
        tl.store(expert_ids + token * k + slots, tl.where(real, ids, num_experts).to(tl.int64), slots < k)
        tl.store(weights + token * k + slots, tl.where(real, shares * scale, 0.0), slots < k)

        scores = normalised_scores(log_scores(logits, peak, log_total, SCORE), probabilities, SCORE)
        scores = tl.where(real, scores, 0.0)  # not a product: padding may hold NaN
        counts += tl.where(real, chosen.to(tl.float32), 0.0)
        score_sums += scores
        z_sum += tl.where(real, (peak + log_total) * (peak + log_total), 0.0)
        top_score_sum += tl.max(scores, 0)
        tokens += real.to(tl.float32)

    record = partial + tl.program_id(0).to(tl.int64) * (2 * num_experts + 3)
    tl.store(record + experts, counts, exists)
    tl.store(record + num_experts + experts, score_sums, exists)
    tl.store(record + 2 * num_experts, z_sum)
    tl.store(record + 2 * num_experts + 1, top_score_sum)
    tl.store(record + 2 * num_experts + 2, tokens)


@triton.jit(do_not_specialize=["chunks", "num_experts"])
def _sum_chunks(
    partial: tl.tensor,
    counts: tl.tensor,
    score_sums: tl.tensor,
    z_sums: tl.tensor,
    top_score_sums: tl.tensor,
    tokens: tl.tensor,
    chunks: int,
    num_experts: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    sequence, width = tl.program_id(0).to(tl.int64), 2 * num_experts + 3
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float64)  # in which counts stay exact however long the sequence
    for first in range(0, chunks, ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        inside = (rows < chunks) & (columns[None, :] < width)
        tile = tl.load(partial + (sequence * chunks + rows) * width + columns[None, :], inside, other=0.0)
        total += tl.sum(tile, 0).to(tl.float64)

    whole, sums = total.to(tl.int64), total.to(tl.float32)
    experts, extra = columns - num_experts, columns - 2 * num_experts
    tl.store(counts + sequence * num_experts + columns, whole, columns < num_experts)
    tl.store(score_sums + sequence * num_experts + experts, sums, (experts >= 0) & (extra < 0))
    own = sequence + tl.zeros_like(columns)
    tl.store(z_sums + own, sums, extra == 0)
    tl.store(top_score_sums + own, sums, extra == 1)
    tl.store(tokens + own, whole, extra == 2)


@triton.jit(do_not_specialize=["length", "k"], do_not_specialize_on_alignment=["grad_weights", "grad_z_sums"])
def _differentiate(
    result: tl.tensor,
    grad_weights: tl.tensor,
    grad_score_sums: tl.tensor,
    grad_z_sums: tl.tensor,
    all_logits: tl.tensor,
    expert_ids: tl.tensor,
    length: int,
    num_experts: int,
    scale: float,
    k: int,
    SCORE: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    PLACES: tl.constexpr,
) -> None:
    token, sequence = tl.program_id(0).to(tl.int64), (tl.program_id(0) // length).to(tl.int64)
    experts = tl.arange(0, PLACES)
    exists = experts < num_experts
    logits = tl.load(all_logits + token * num_experts + experts, exists, other=float("-inf"))

    chosen = tl.zeros((PLACES,), tl.int32)
    by_expert = tl.zeros((PLACES,), tl.float32)
    for slot in range(k):
        here = experts == tl.load(expert_ids + token * k + slot).to(tl.int32)
        chosen = tl.where(here, 1, chosen)
        if grad_weights is not None:
            by_expert = tl.where(here, tl.load(grad_weights + token * k + slot), by_expert)
    grad_scores = tl.zeros((PLACES,), tl.float32)
    if grad_score_sums is not None:
        grad_scores = tl.load(grad_score_sums + sequence * num_experts + experts, exists, other=0.0)
    grad_z = tl.zeros((), tl.float32)
    if grad_z_sums is not None:
        grad_z = tl.load(grad_z_sums + sequence)

    grad = logit_gradient(logits, chosen != 0, by_expert, grad_scores, grad_z, scale, SCORE, RENORMALIZE)
    real = tl.load(expert_ids + token * k) < num_experts
    tl.store(result + token * num_experts + experts, tl.where(real, grad, 0.0), exists)
