"""Trying a run's plug-in parts on a few tokens, so that a wrong shape or sign is named before it spoils a result."""

import torch
from torch import Tensor

from moe.config.schema import Config
from moe.errors import require
from moe.kernels.policy import PLAIN
from moe.registry import BIAS_RULES, LOSSES, SCORES, SELECTIONS, Registry
from moe.routing.choice import ScoredTokens, TokenRouting, choose, weigh
from moe.routing.scores import ranks


def try_parts(config: Config, device: torch.device) -> None:
    router, topk, balance, experts = config.router, config.topk, config.balance, config.moe.num_experts
    chosen: list[tuple[Registry, str]] = [
        (SCORES, router.score),
        (SELECTIONS, topk.selection),
        (BIAS_RULES, balance.bias_rule),
    ]
    rule = BIAS_RULES[balance.bias_rule]
    if not balance.losses and rule.statistic is None and all(name in parts.built_in for parts, name in chosen):
        return
    tokens = experts + topk.k + 1  # like no other size, so that a mixed-up axis shows
    logits = torch.randn(tokens, experts, generator=torch.Generator().manual_seed(0)).to(device)

    scores = SCORES[router.score].function(logits)
    _require_shape(f"router.score={router.score}", scores, "[T, E]", (tokens, experts))
    require((scores >= 0).all(), f"router.score={router.score} gave a negative score or NaN. Scores must be positive.")

    ids = SELECTIONS[topk.selection].function(scores, topk)
    _require_shape(f"topk.selection={topk.selection}", ids, "[T, K]", (tokens, topk.k))
    require(
        not ids.is_floating_point() and ids.min() >= 0 and ids.max() < experts and ids.sort().values.diff().all(),
        f"topk.selection={topk.selection} must give each token {topk.k} different integers from 0 to {experts - 1}.",
    )

    ids = choose(logits, None, router, topk)
    logits = logits.clone().requires_grad_()
    routing = TokenRouting(logits, ids, weigh(logits, ids, router)[0], router.score)
    for name in balance.losses:
        losses = LOSSES[name].function(routing)
        _require_shape(f"balance.losses.{name}", losses, "[T]", (tokens,))
        require(
            losses.requires_grad or not balance.losses[name],
            f"balance.losses.{name} has no gradient, so it would train nothing. To log it, give it a coefficient of 0.",
        )

    bias, more = torch.zeros(experts, device=device), []
    if rule.statistic is not None:
        scored = ScoredTokens(ranks(router.score, logits.detach()), bias, routing.mask, topk, PLAIN)
        more.append(rule.statistic(scored))
        require(
            isinstance(more[0], Tensor) and more[0].dtype != torch.bool,
            f"The statistic of balance.bias_rule={balance.bias_rule} must return a tensor of numbers to add up.",
        )
    bias = rule.function(bias, ids.flatten().bincount(minlength=experts), 0.0, *more)
    _require_shape(f"balance.bias_rule={balance.bias_rule}", bias, "[E]", (experts,))


def _require_shape(part: str, result: object, named: str, shape: tuple[int, ...]) -> None:
    got = f"one of {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
    require(
        isinstance(result, Tensor) and result.shape == shape,
        f"{part} must return a tensor {named}, which in a trial was {list(shape)}, and returned {got}.",
    )
