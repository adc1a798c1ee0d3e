import pytest
import torch

from moe import TopKConfig
from moe.routing.stats import RoutingStats
from tests.routing.tokens import A, B, plain_router, route
from tests.support import assert_close


def test_padding_is_no_load():
    logits = torch.tensor([A, B, A, A], requires_grad=True)
    routing = route(plain_router(), logits, mask=[1, 1, 0, 0])
    stats = routing.stats
    assert stats.counts.tolist() == [[1, 1]] and routing.expert_ids.flatten().tolist() == [0, 1, 2, 2]
    assert_close(stats.aux_loss(), 1.0)
    assert_close(stats.z_loss(), torch.tensor(4.0).log() ** 2)
    (stats.aux_loss() + stats.z_loss() + routing.weights.sum()).backward()
    assert logits.grad[:2].all() and not logits.grad[2:].any()


@pytest.mark.parametrize("scope", ["micro_batch", "sequence"])
def test_nothing_but_padding_gives_zero(scope):
    logits = torch.tensor([A, A], requires_grad=True)
    stats = route(plain_router(), logits, mask=[0, 0]).stats
    (stats.aux_loss(scope) + stats.z_loss()).backward()
    assert stats.aux_loss(scope) == 0 and stats.z_loss() == 0 and not logits.grad.any()


def test_sequence_scope():
    stats = route(plain_router(), [[A, A], [B, B]]).stats
    assert_close(stats.aux_loss("sequence"), 1.5)
    assert_close(stats.aux_loss("micro_batch"), 1.0)
    ragged = route(plain_router(), [[A, B, A], [B, B, B]], mask=[[1, 1, 0], [1, 0, 0]]).stats
    assert_close(ragged.aux_loss("sequence"), (2 * 1.0 + 1 * 1.5) / 3)


def test_collapsed_layers_do_not_cancel():
    layers = [route(plain_router(), tokens).stats for tokens in ([A, A], [B, B])]
    assert_close(RoutingStats.stack(layers).aux_loss(), [1.5, 1.5])


@pytest.mark.parametrize("k", [1, 3, 8])
def test_uniform_scores_give_one(k):
    assert_close(route(plain_router(8, TopKConfig(k=k)), torch.zeros(5, 8)).stats.aux_loss(), 1.0)


@pytest.mark.parametrize(("score", "aux"), [("softmax", 1.5), ("topk_softmax", 1.5), ("sigmoid", 1.2)])
def test_aux_uses_the_routers_own_scores(score, aux, recwarn):
    assert_close(route(plain_router(score=score), [A]).stats.aux_loss(), aux)


def test_aux_counts_the_experts_really_used():
    router = plain_router(4, TopKConfig(k=2, groups=2, keep_groups=1))
    routing = route(router, torch.tensor([[0.4, 0.05, 0.3, 0.25]]).log())
    assert routing.expert_ids.tolist() == [[2, 3]]
    assert_close(routing.stats.aux_loss(), 1.1)


def test_bf16_swallows_neither_the_bias_nor_the_counts():
    router = plain_router()
    router.selection_bias.fill_(0.501)
    router.bfloat16()
    counts = route(router, torch.tensor([A] * 1025 + [B] * 1023).bfloat16()).stats.counts[0]
    router.update_bias(counts, 0.001)
    assert counts.tolist() == [1025, 1023]
    assert_close(router.selection_bias, [0.5, 0.502], 1e-6)


def test_a_balanced_expert_keeps_its_bias():
    router = plain_router(3)
    router.update_bias(torch.tensor([2**40 + 1, 2**40, 2**40 - 1]), 0.25)
    assert router.selection_bias.tolist() == [-0.25, 0, 0.25]
