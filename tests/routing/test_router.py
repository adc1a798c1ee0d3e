import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moe import RouterConfig, TopKConfig
from moe.registry import SCORES
from moe.routing.gate import Gate
from moe.routing.router import Router
from tests.routing.tokens import plain_router, route
from tests.support import assert_close


def route_by_hand(logits, bias, score, renormalize, scale, topk):
    """One token, in Python floats."""
    if score in ("softmax", "topk_softmax"):
        scores = [math.exp(x) / sum(map(math.exp, logits)) for x in logits]
    elif score == "sigmoid":
        scores = [1 / (1 + math.exp(-x)) for x in logits]
    else:
        scores = [math.sqrt(math.log1p(math.exp(x))) for x in logits]
    ranks = [s + b for s, b in zip(logits if score == "topk_softmax" else scores, bias, strict=True)]
    size = len(logits) // topk.groups
    groups = [range(start, start + size) for start in range(0, len(logits), size)]
    groups.sort(key=lambda group: -sum(sorted(ranks[e] for e in group)[-topk.group_score_top :]))
    chosen = sorted((e for group in groups[: topk.keep_groups] for e in group), key=lambda e: -ranks[e])[: topk.k]
    total = sum(scores[e] for e in chosen) if renormalize or score == "topk_softmax" else 1
    return chosen, [scale * scores[e] / total for e in chosen], [s / sum(scores) for s in scores]


@st.composite
def selections(draw):
    groups, size = draw(st.integers(1, 4)), draw(st.integers(2, 5))
    keep = draw(st.integers(1, groups))
    k, top = draw(st.integers(2, keep * size)), draw(st.integers(1, size))
    return groups * size, TopKConfig(k=k, groups=groups, keep_groups=keep, group_score_top=top)


@pytest.mark.parametrize("score", SCORES.built_in)
@given(selections(), st.booleans(), st.sampled_from([1.0, 2.5]), st.sampled_from([0.0, 1.0]), st.integers(0, 2**16))
def test_equals_routing_by_hand(device, score, selection, renormalize, scale, bias_std, seed):
    torch.manual_seed(seed)
    experts, topk = selection
    router = plain_router(experts, topk, score=score, renormalize=renormalize, scale=scale).to(device)
    router.selection_bias.copy_(bias_std * torch.randn(experts) - 2 * bias_std)  # mostly below 0
    logits = 2 * torch.randn(7, experts)
    routing = route(router, logits.to(device))

    bias = router.selection_bias.tolist()
    by_hand = [route_by_hand(row, bias, score, renormalize, scale, topk) for row in logits.tolist()]
    ids, weights, scores = zip(*by_hand, strict=True)
    assert routing.expert_ids.tolist() == list(ids)
    assert_close(routing.weights, weights)
    assert_close(routing.stats.score_sums[0], torch.tensor(scores).sum(0))
    assert routing.stats.counts[0].tolist() == torch.tensor(ids).flatten().bincount(minlength=experts).tolist()
    assert_close(routing.stats.z_loss(), sum(math.log(sum(map(math.exp, row))) ** 2 for row in logits.tolist()) / 7)


def test_no_token_spans_more_than_the_kept_groups():
    router = plain_router(256, TopKConfig(k=8, groups=8, keep_groups=4), score="sigmoid")
    groups = route(router, torch.randn(500, 256)).expert_ids // 32
    assert max(len(set(row)) for row in groups.tolist()) == 4


@pytest.mark.parametrize(("best", "group"), [(1, 0), (2, 1), (4, 2)])
def test_group_score(best, group):
    scores = torch.tensor([[0.9, 0.1, 0.1, 0.1, 0.6, 0.55, 0.05, 0.05, 0.5, 0.45, 0.44, 0.43]])
    router = plain_router(12, TopKConfig(k=1, groups=3, keep_groups=1, group_score_top=best), score="sigmoid")
    assert route(router, scores.logit()).expert_ids.item() == 4 * group


@pytest.mark.parametrize(
    ("score", "renormalize", "weights"),
    [("softmax", False, [0.4, 0.3]), ("softmax", True, [4 / 7, 3 / 7]), ("topk_softmax", False, [4 / 7, 3 / 7])],
)
def test_order_of_softmax_and_topk(score, renormalize, weights):
    router = plain_router(4, TopKConfig(k=2), score=score, renormalize=renormalize)
    assert_close(route(router, torch.tensor([[4.0, 3, 2, 1]]).log()).weights, [weights])


@pytest.mark.parametrize("config", [RouterConfig(), RouterConfig(score="topk_softmax", renormalize=False)])
def test_a_constant_weight_warns(config):
    with pytest.warns(UserWarning, match="no gradient"):
        Router(4, 4, config, TopKConfig(k=1))


@pytest.mark.parametrize("score", SCORES.built_in)
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("centre", [-1e4, -200, -20, 20, 200, 1e4])
def test_logits_far_from_zero(score, renormalize, centre):
    logits = (centre + torch.randn(8, 6) * torch.tensor([1, 100]).repeat(4)[:, None]).requires_grad_()
    routing = route(plain_router(6, TopKConfig(k=2), score=score, renormalize=renormalize), logits)
    ((routing.weights * torch.randn(8, 2)).sum() + routing.stats.aux_loss() + routing.stats.z_loss()).backward()
    assert routing.weights.isfinite().all() and logits.grad.isfinite().all()
    assert_close(routing.stats.score_sums.sum(), 8.0)
    if renormalize:
        assert_close(routing.weights.sum(1), torch.ones(8))


@pytest.mark.parametrize("score", SCORES.built_in)
def test_ties_go_to_the_lower_expert(device, score):
    router = plain_router(160, TopKConfig(k=3, groups=8, keep_groups=2), score=score).to(device)
    logits = torch.zeros(50, 160, device=device)
    logits[:, 150] = 1
    assert route(router, logits).expert_ids.tolist() == [[150, 0, 1]] * 50


@pytest.mark.parametrize("tokens", [0, 1, 33])
def test_the_gate_is_fp32_under_autocast(device, tokens):
    gate, hidden = Gate(5120, 160).to(device), torch.randn(tokens, 5120, device=device).bfloat16()
    with torch.autocast(device.type, torch.bfloat16):
        logits = gate(hidden)
    assert logits.dtype == torch.float32
    assert_close(logits, hidden.double() @ gate.weight.double().T + gate.bias.double())
