"""Our router behind the fused functions that Megatron code takes from Transformer Engine or MindSpeed."""

import torch
from torch import Tensor

from moe.config.layer import RouterConfig, TopKConfig
from moe.errors import require, require_choice
from moe.kernels.policy import FUSED, kernel_rule
from moe.kernels.router.dense_operators import fused_dense_routing
from moe.routing.choice import choose, weigh

__all__ = ["fused_compute_score_for_moe_aux_loss", "fused_moe_aux_loss", "fused_topk_with_score_function"]


def fused_topk_with_score_function(
    logits: Tensor,
    topk: int,
    use_pre_softmax: bool,
    num_groups: int | None,
    group_topk: int | None,
    scaling_factor: float | None,
    score_function: str,
    expert_bias: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Dense probabilities [T, E] in the logits' dtype, and the boolean routing map [T, E].

    Groups score by their best `topk // group_topk`. sigmoid and sqrtsoftplus renormalise when `topk > 1`.
    """
    _check(logits, score_function)
    softmax = score_function == "softmax"
    router = RouterConfig(
        score="topk_softmax" if softmax and not use_pre_softmax else score_function,
        renormalize=not softmax and topk > 1,
        scale=scaling_factor or 1.0,
    )
    if expert_bias is not None:
        require(
            expert_bias.shape == logits.shape[-1:],
            f"expert_bias has shape {tuple(expert_bias.shape)}, but the logits have {logits.shape[-1]} experts.",
        )
        expert_bias = expert_bias.detach().float()
    fp32, selection = logits.float(), _selection(logits, topk, num_groups, group_topk)
    if FUSED.router(fp32, router, selection):
        probs, _, routing_map = fused_dense_routing(fp32, expert_bias, kernel_rule(router, selection))
        return probs.to(logits.dtype), routing_map
    expert_ids = choose(fp32, expert_bias, router, selection)
    weights, _ = weigh(fp32, expert_ids, router)
    return torch.zeros_like(logits).scatter(-1, expert_ids, weights.to(logits.dtype)), _routing_map(logits, expert_ids)


def fused_compute_score_for_moe_aux_loss(logits: Tensor, topk: int, score_function: str) -> tuple[Tensor, Tensor]:
    """The routing map [T, E] of plain top-k, without bias or groups, and fp32 scores [T, E] that sum to 1."""
    _check(logits, score_function)
    router, fp32, selection = RouterConfig(score=score_function), logits.float(), _selection(logits, topk, None, None)
    if FUSED.router(fp32, router, selection):
        _, scores, routing_map = fused_dense_routing(fp32, None, kernel_rule(router, selection))
        return routing_map, scores
    expert_ids = choose(fp32, None, router, selection)
    return _routing_map(logits, expert_ids), weigh(fp32, expert_ids, router)[1]


def fused_moe_aux_loss(
    probs: Tensor, tokens_per_expert: Tensor, total_num_tokens: int | Tensor, num_experts: int, topk: int, coeff: float
) -> Tensor:
    """`coeff * E * sum_i(f_i * P_i)` as an fp32 scalar, from scores [T, E] and counts [E]."""
    _refuse_float64("probs", probs)
    require(
        probs.ndim == 2 and tokens_per_expert.shape == probs.shape[1:],
        f"probs {tuple(probs.shape)} must be [T, E] and tokens_per_expert {tuple(tokens_per_expert.shape)} [E].",
    )
    tokens = torch.as_tensor(total_num_tokens).float().clamp(min=1)
    load = tokens_per_expert.float() / (tokens * topk)
    return coeff * num_experts * (load * probs.sum(0, dtype=torch.float32)).sum() / tokens


def _check(logits: Tensor, score_function: str) -> None:
    _refuse_float64("logits", logits)
    require_choice("score_function", score_function, ("softmax", "sigmoid", "sqrtsoftplus"))


def _refuse_float64(name: str, tensor: Tensor) -> None:
    require(
        tensor.dtype in (torch.float32, torch.bfloat16, torch.float16),
        f"{name} is {tensor.dtype}, but routing is computed in float32. Pass float32, bfloat16 or float16.",
    )


def _selection(logits: Tensor, topk: int, num_groups: int | None, group_topk: int | None) -> TopKConfig:
    # Megatron writes "no groups" as None, and Transformer Engine's kernels as 0 or -1.
    if group_topk is None or group_topk <= 0:
        config = TopKConfig(k=topk)
    else:
        groups = num_groups or 0
        require(groups > 0, f"group_topk={group_topk} needs num_groups, which is {num_groups}.")
        require(topk >= group_topk, f"topk={topk} is below group_topk={group_topk}, which leaves groups no score.")
        config = TopKConfig(k=topk, groups=groups, keep_groups=group_topk, group_score_top=topk // group_topk)
    config.check_fits(logits.shape[-1])
    return config


def _routing_map(logits: Tensor, expert_ids: Tensor) -> Tensor:
    return torch.zeros_like(logits, dtype=torch.bool).scatter(-1, expert_ids, True)
