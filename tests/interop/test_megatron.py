import pytest
import torch
import torch.nn.functional as F

from moe.interop.megatron import (
    fused_compute_score_for_moe_aux_loss,
    fused_moe_aux_loss,
    fused_topk_with_score_function,
)
from tests.routing.tokens import A
from tests.support import assert_close

SCORES = {"softmax": lambda x: x.softmax(-1), "sigmoid": torch.sigmoid, "sqrtsoftplus": lambda x: F.softplus(x).sqrt()}


@pytest.fixture(autouse=True)
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def by_thresholds(logits, k, pre_softmax, groups, keep, scale, function, bias):
    """The same routing in fp64, with masks in place of indices."""
    after = function == "softmax" and not pre_softmax
    scores = logits if after else SCORES[function](logits)
    ranks = scores.detach() + (0 if bias is None else bias)
    if keep:
        sums = ranks.view(len(ranks), groups, -1).sort().values[..., -(k // keep) :].sum(-1)
        kept = sums >= sums.sort().values[:, -keep, None]
        ranks = ranks.masked_fill(~kept.repeat_interleave(ranks.shape[1] // groups, 1), -torch.inf)
    chosen = ranks >= ranks.sort().values[:, -k, None]
    probs = (scores.exp() if after else scores) * chosen
    if after or (function != "softmax" and k > 1):
        probs = probs / probs.sum(-1, keepdim=True)
    return probs * (scale or 1), chosen


@pytest.mark.parametrize(
    ("function", "pre_softmax"), [("softmax", True), ("softmax", False), ("sigmoid", False), ("sqrtsoftplus", False)]
)
@pytest.mark.parametrize(("k", "groups", "keep"), [(1, None, None), (4, None, None), (6, 4, 2), (3, 8, 3)])
@pytest.mark.parametrize("extras", [False, True])
def test_topk(device, function, pre_softmax, k, groups, keep, extras):
    logits, upstream = torch.randn(20, 32, requires_grad=True), torch.randn(20, 32)
    scale, bias = (2.5, 0.1 * torch.randn(32)) if extras else (None, None)
    settings = (k, pre_softmax, groups, keep, scale, function)
    probs, routing_map = fused_topk_with_score_function(
        logits.to(device), *settings, bias.to(device) if extras else None
    )
    expected, expected_map = by_thresholds(logits.double(), *settings, bias)
    assert routing_map.dtype == torch.bool and torch.equal(routing_map.cpu(), expected_map)
    assert_close(probs, expected)
    if k > 1 or function != "softmax" or pre_softmax:  # otherwise the weight is constant
        assert_close(*(torch.autograd.grad(each.cpu(), logits, upstream)[0] for each in (probs, expected)))


@pytest.mark.parametrize("function", SCORES)
def test_scores_for_the_aux_loss(device, function):
    logits = torch.stack([torch.randperm(16) for _ in range(9)]).to(device, torch.bfloat16) / 4 - 2
    routing_map, scores = fused_compute_score_for_moe_aux_loss(logits, 3, function)
    expected = SCORES[function](logits.double())
    assert scores.dtype == torch.float32 and torch.equal(routing_map, logits >= 13 / 4 - 2)
    assert_close(scores, expected / expected.sum(-1, keepdim=True))
    assert fused_topk_with_score_function(logits, 3, False, None, None, None, function, None)[0].dtype == torch.bfloat16


def test_aux_loss_and_its_gradient(device):
    logits = torch.tensor([A, A], device=device, requires_grad=True)
    routing_map, scores = fused_compute_score_for_moe_aux_loss(logits, 1, "softmax")
    loss = fused_moe_aux_loss(scores, routing_map.sum(0), 2, 2, 1, 0.01)
    loss.backward()
    assert_close(loss, 0.015)
    assert_close(logits.grad, [[0.001875, -0.001875]] * 2)


def test_aux_loss_accumulates_in_fp32():
    probs, counts = torch.rand(4099, 8).bfloat16(), torch.arange(8) + 1021
    loss = fused_moe_aux_loss(probs, counts, 4099, 8, 2, 0.5)
    assert loss.dtype == torch.float32
    assert_close(loss, (probs.double().sum(0) @ counts.double()) * 8 * 0.5 / (2 * 4099**2))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"logits": torch.zeros(2, 8, dtype=torch.float64)}, "float64"),
        ({"score_function": "tanh"}, "tanh"),
        ({"topk": 9}, "9"),
        ({"num_groups": 3, "group_topk": 1}, "does not divide"),
        ({"group_topk": 1}, "needs num_groups"),
        ({"num_groups": 4, "group_topk": 3}, "below group_topk"),
        ({"expert_bias": torch.zeros(3)}, "expert_bias"),
    ],
)
def test_refusals(change, words):
    unset = dict.fromkeys(["num_groups", "group_topk", "scaling_factor", "expert_bias"])
    arguments = {"logits": torch.zeros(2, 8), "topk": 2, "use_pre_softmax": False, "score_function": "sigmoid", **unset}
    with pytest.raises(ValueError, match=words):
        fused_topk_with_score_function(**arguments | change)
