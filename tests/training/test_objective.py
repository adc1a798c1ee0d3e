"""The objective, on tokens small enough to work by hand."""

import pytest
import torch
import torch.distributed as dist

from moe.config.balance import BalanceConfig
from moe.data.stream import Batch
from moe.model.loss import cross_entropy_sum
from moe.routing.stats import RoutingStats
from moe.training.objective import accumulate_gradients
from tests.routing.tokens import A, B, plain_router
from tests.support import assert_close


def step(micro_batches, **balance):
    """Each micro-batch is one sequence of router logits. There is no task loss."""
    router = plain_router()
    batches = [Batch(torch.tensor([each]), None, torch.ones(1, len(each), dtype=torch.bool)) for each in micro_batches]

    def forward(batch):
        return torch.zeros(()), RoutingStats.stack([router(batch.inputs, batch.mask).stats])

    totals = accumulate_gradients(forward, torch.Tensor.backward, batches, BalanceConfig(aux_coeff=1.0, **balance))
    router.update_bias(totals.counts[0], 0.001)
    return totals.aux_loss.item(), router.gate.weight.grad, router.selection_bias


def step_on_rank(by_rank, scope):
    return step(by_rank[dist.get_rank()], scope=scope)


@pytest.mark.parametrize(("scope", "aux"), [("global", 1.125), ("micro_batch", 1.25), ("sequence", 1.25)])
def test_aux_strength_depends_on_neither_ranks_nor_accumulation(on_ranks, scope, aux):
    accumulated, gradient, _ = step([[A, A], [A, B]], scope=scope)
    first, second = on_ranks(2, step_on_rank, [[[A, A]], [[A, B]]], scope)
    assert_close([accumulated, first[0], second[0]], [aux] * 3)
    assert_close(first[1] + second[1], gradient)
    if scope == "global":
        assert_close(gradient, step([[A, A, A, B]], scope="micro_batch")[1])


def test_the_running_estimate_uses_the_counts_so_far():
    aux, gradient, _ = step([[A, A], [A, B]], scope="global", global_counts="running")
    weight, tokens = torch.eye(2, requires_grad=True), torch.tensor([A, A, A, B])
    loads = torch.tensor([[1.0, 0.0]] * 2 + [[0.75, 0.25]] * 2)
    (2 * (loads * (tokens @ weight.T).softmax(-1)).sum() / 4).backward()
    assert_close(gradient, weight.grad)
    assert_close(aux, 1.125)


def test_the_bias_moves_once_from_the_counts_of_all_ranks(on_ranks):
    by_rank = [[[A, A], [A, A], [A, A], [B, B]], [[A, B], [B, B], [B, B], [B, B]]]  # (6, 2) and (1, 7)
    for _, _, bias in on_ranks(2, step_on_rank, by_rank, "global"):
        assert_close(bias, [0.001, -0.001])


def test_the_loss_is_no_average_of_averages():
    router = plain_router()

    def batch(loss, tokens):
        right = torch.tensor(-loss).exp()
        logits = torch.stack([right, 1 - right]).log().expand(1, 3, 2)
        return Batch(logits, torch.zeros(1, 3, dtype=torch.long), torch.arange(3)[None] < tokens)

    def forward(each):
        return cross_entropy_sum(*each), RoutingStats.stack([router(each.inputs, each.mask).stats])

    objectives = []
    totals = accumulate_gradients(forward, objectives.append, [batch(4.0, 1), batch(2.0, 3)], BalanceConfig())
    assert_close([totals.loss, sum(objectives)], [2.5, 2.5])


def test_the_objective_sums_over_layers():
    router, objectives = plain_router(), []
    layers = [router(torch.tensor([tokens]), torch.ones(1, 2, dtype=torch.bool)).stats for tokens in ([A, A], [B, B])]
    batch, balance = Batch(None, None, torch.ones(1, 2)), BalanceConfig(aux_coeff=0.1, z_coeff=0.01)
    accumulate_gradients(lambda _: (torch.zeros(()), RoutingStats.stack(layers)), objectives.append, [batch], balance)
    assert_close(objectives[0], 0.1 * 2 * 1.5 + 0.01 * 2 * torch.tensor(4.0).log() ** 2)
