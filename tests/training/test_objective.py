"""The objective, on tokens small enough to work by hand."""

import pytest
import torch
import torch.distributed as dist

import moe
from tests.routing.tokens import A, B, plain_router
from tests.support import assert_close
from tests.training.by_hand import batch_of, run_step


def step(micro_batches, **balance):
    """Each micro-batch is one sequence of router logits."""
    router = plain_router()
    totals = run_step([router], [batch_of(each) for each in micro_batches], aux_coeff=1.0, **balance)
    router.update_bias(totals.counts[0], 0.001)
    return totals.terms["aux_loss"].item(), router.gate.weight.grad, router.selection_bias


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


@pytest.mark.parametrize("field", ["mask", "loss_mask"])
def test_the_loss_is_no_average_of_averages(field):
    def batch(loss, tokens):
        right = torch.tensor(-loss).exp()
        return batch_of(torch.stack([right, 1 - right]).log().expand(3, 2), **{field: torch.arange(3)[None] < tokens})

    objectives = []
    totals = run_step([plain_router()], [batch(4.0, 1), batch(2.0, 3)], objectives.append, predicts=True)
    assert_close([totals.terms["loss"], sum(objectives)], [2.5, 2.5])
    assert totals.counts.sum() == (4 if field == "mask" else 6)  # a token outside the loss is routed all the same


@pytest.mark.parametrize(("at", "factor"), [(1, 1), (10, 1), (15, 0.75), (30, 0), (99, 0)])
def test_the_objective_sums_over_layers_with_the_steps_coefficients(at, factor):
    mirrored, objectives = plain_router(), []
    mirrored.gate.weight.data = mirrored.gate.weight.flip(0)
    balance = {"aux_coeff": 0.1, "z_coeff": 0.01, "schedule": {"aux_coeff": [[10, 1], [30, 0]]}}
    run_step([plain_router(), mirrored], [batch_of([A, A])], objectives.append, step=at, **balance)
    assert_close(objectives[0], factor * 0.1 * 2 * 1.5 + 0.01 * 2 * torch.tensor(4.0).log() ** 2)


def test_exact_counts_start_anew_with_each_step():
    router, batches, balance = plain_router(), [batch_of([A, A]), batch_of([A, B])], {"aux_coeff": 1.0}
    objectives = []
    run_step([router], batches, objectives.append, steps_before=[[batch_of([B, B])] * 2], **balance)
    assert_close(sum(objectives[2:]), 1.125)


def test_a_registered_loss_is_a_mean_over_real_tokens(own_parts):
    @moe.register_loss("surprise")
    def surprise(routing):  # would be infinite at a weight of 0, and could not gather at a sentinel
        return -(routing.weights * routing.scores.gather(1, routing.expert_ids)).log().sum(1)

    router, batch = plain_router(), batch_of([A, [0.0, 0.0], B], mask=torch.tensor([[True, True, False]]))
    totals = run_step([router], [batch], losses={"surprise": 0.5})
    weight = torch.eye(2, requires_grad=True)
    expected = -2 * (batch.inputs[0, :2] @ weight.T).log_softmax(-1)[:, 0].mean()
    (0.5 * expected).backward()
    assert_close(totals.terms["surprise"], expected[None])
    assert_close(router.gate.weight.grad, weight.grad)
