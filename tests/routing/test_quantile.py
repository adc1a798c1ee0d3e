"""Quantile balancing, against quantiles of the sorted thresholds."""

import math
import re
from types import SimpleNamespace

import pytest
import torch

import moe
from moe import TopKConfig
from moe.commands.hydra_app import compose
from moe.commands.main import main
from moe.errors import UserError
from moe.model.decoder import Decoder
from moe.parallel.meshes import ALONE
from moe.routing.health import max_violation
from moe.routing.quantile import BINS
from moe.runs.checkpoint import TensorReader
from moe.runs.paths import checkpoint_path
from moe.training.resolve import _resolve_graph, resolve
from moe.training.step.bias import BiasUpdate
from tests.routing.tokens import plain_router, route
from tests.support import ROOT, SMALL, assert_close, train, without_timing

EXPERTS, K = 16, 4
EVERY_STEP = "trainer.checkpoint_every=1", "trainer.keep_checkpoints=null"


def skewed(tokens):
    return torch.randn(tokens, EXPERTS) + torch.randn(EXPERTS)


def moved(router, logits, rate=1.0, mask=None):
    mask = torch.ones(len(logits), dtype=torch.bool) if mask is None else mask
    counts = route(router, logits, mask).stats.counts[0]
    return router.moved_bias(counts, rate, "quantile", router.bias_statistic(logits, mask, "quantile"))


def test_the_bias_goes_to_the_exact_quantile_within_a_bin():
    router, logits = plain_router(EXPERTS, TopKConfig(k=K), score="sigmoid"), skewed(4000)
    router.selection_bias.copy_(0.1 * torch.randn(EXPERTS))
    scores, bias = logits.double().sigmoid(), router.selection_bias.double()
    cutoffs = (scores + bias).sort(descending=True).values[:, K, None]
    exact = (cutoffs - scores).sort(0).values[4000 * K // EXPERTS - 1]
    exact -= exact.mean()
    assert (moved(router, logits) - exact).abs().max() < (bias.max() - bias.min() + 2) / BINS
    assert_close(moved(router, logits, 0.25), 0.75 * bias + 0.25 * moved(router, logits))


def test_the_quantile_is_interpolated_within_its_bin():
    """The bins are 0.002 wide, and each expert is owed 2 of the 4 tokens."""
    scores = torch.tensor([[0.7, 0.1995], [0.7, 0.1995], [0.7, 0.1995], [0.3, 0.4005]])
    # Thresholds: -0.5005 three times and 0; then 0 three times and -0.1005.
    first, second = -0.502 + 0.002 * 2 / 3, 0.002 * 1 / 3
    expected = [(first - second) / 2, (second - first) / 2]
    assert_close(moved(plain_router(score="sigmoid"), scores.logit()), expected)


@pytest.mark.parametrize("score", ["sigmoid", "softmax", "sqrtsoftplus", "topk_softmax"])
def test_a_few_updates_even_out_fixed_scores(score):
    router, logits = plain_router(EXPERTS, TopKConfig(k=K), score=score), skewed(8000)
    assert max_violation(route(router, logits).stats.counts) > 1.5
    for _ in range(12):
        router.selection_bias.copy_(moved(router, logits))
    assert max_violation(route(router, logits).stats.counts) < 0.1


def test_padding_counts_for_nothing():
    router, logits, mask = plain_router(EXPERTS, TopKConfig(k=K), score="sigmoid"), skewed(90), torch.rand(90) < 0.6
    router.selection_bias.copy_(0.1 * torch.randn(EXPERTS))
    padded = logits.masked_fill(~mask[:, None], math.nan)
    assert torch.equal(moved(router, padded, mask=mask), moved(router, logits[mask]))
    assert torch.equal(moved(router, logits, mask=torch.zeros_like(mask)), router.selection_bias)


def bias_at(folder, step):
    return TensorReader(checkpoint_path(folder, step)).read("model.layers.1.mlp.router.selection_bias")


def test_a_run_follows_its_schedule_and_resumes(tmp_path):
    settings = "balance=quantile", "+balance.schedule.bias_rate=[[1,0],[2,1],[3,1],[4,0]]", "data.micro_batch=2"
    rows = train(tmp_path / "whole", *settings, *EVERY_STEP)
    first, second, third, fourth = (bias_at(tmp_path / "whole", step) for step in (1, 2, 3, 4))
    assert not first.any() and second.any() and not torch.equal(second, third) and torch.equal(third, fourth)
    # From before the bias first moves: step 1's histogram must not be left over for step 2.
    resumed = train(tmp_path / "rest", *settings, f"resume={checkpoint_path(tmp_path / 'whole', 1)}")
    assert without_timing(resumed) == without_timing(rows)


def test_a_frozen_router_keeps_its_bias(tmp_path):
    assert train(tmp_path, "balance=quantile", "optim.freeze=[router]")[-1]["moe/bias_range"] == 0


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_verify_passes(precision, capsys):
    main(["verify", "balance=quantile", "trainer.accelerator=cpu", f"trainer.precision={precision}"])
    assert "selection bias update" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("topk=group_limited", "topk.keep_groups=4 of topk.groups=8"),
        ("topk.k=16", "topk.k=16 of moe.num_experts=16"),
        ("topk.selection=mine", "topk.selection=mine"),
    ],
)
def test_a_selection_that_it_cannot_balance_is_refused(own_parts, overrides, words):
    moe.register_selection("mine")(lambda scores, topk: scores.topk(topk.k).indices)
    with pytest.raises(UserError, match=f"bias_rule=quantile does not work with {words}"):
        resolve(compose([*SMALL, "balance=quantile", overrides]))


def test_a_rate_that_overshoots_is_refused():
    with pytest.raises(UserError, match=r"balance.bias_rate=2.0 would overshoot"):
        compose([*SMALL, "balance=quantile", "balance.bias_rate=2"])
    with pytest.raises(UserError, match=r"times its schedule of 5 would overshoot"):
        compose([*SMALL, "balance=quantile", "+balance.schedule.bias_rate=[[0,1],[4,5]]"])


def test_counts_alone_are_refused():
    with pytest.raises(UserError, match="quantile needs more than the counts"):
        plain_router().update_bias(torch.tensor([1, 2]), 1.0, "quantile")


def test_the_manuals_rule_gets_its_statistic_summed_over_the_step(own_parts):
    exec(re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)[1], {})
    config = resolve(compose([*SMALL, "balance.bias_rule=by_score", "balance.bias_rate=0.5"]))
    decoder = Decoder(config, 256)
    update, expected = BiasUpdate(decoder, config, ALONE), 0
    for _ in range(2):
        mask = torch.rand(2, 9) < 0.7
        output = decoder(torch.randint(256, (2, 9)), mask, with_routing=True)
        update.observe(output)
        expected += torch.stack([each.logits[mask.flatten()].double().sigmoid().sum(0) for each in output.routings])
    assert_close(update.moved(1, output.stats.counts.sum(1)), 0.5 - 0.5 * expected / expected.mean(1, keepdim=True))


@pytest.mark.parametrize(("rule", "recorded"), [("quantile", True), ("of_counts", True), ("of_scores", False)])
def test_only_a_statistic_that_is_not_capturable_turns_the_graph_off(own_parts, monkeypatch, rule, recorded):
    moe.register_bias_rule("of_counts")(lambda bias, *_: bias)
    moe.register_bias_rule("of_scores", statistic=lambda tokens: tokens.scores.sum(0))(lambda bias, *_: bias)
    monkeypatch.setattr("moe.training.resolve._graph_unsupported_reason", lambda config, workload: None)
    on_gpu = SimpleNamespace(device=torch.device("cuda"))
    assert _resolve_graph(compose([*SMALL, f"balance.bias_rule={rule}"]), on_gpu) == recorded


@pytest.mark.gpu
def test_a_cuda_graph_moves_the_bias_as_eager_steps_do(tmp_path):
    settings = ["balance=quantile", "trainer.accelerator=cuda", "model.hidden=64", "model.expert_width=32"]
    settings += ["data.micro_batch=1", *EVERY_STEP]
    assert resolve(compose([*SMALL, *settings])).trainer.cuda_graph
    train(tmp_path / "graph", *settings)
    train(tmp_path / "eager", *settings, "trainer.cuda_graph=false")
    assert torch.equal(bias_at(tmp_path / "graph", 1), bias_at(tmp_path / "eager", 1))
    assert_close(bias_at(tmp_path / "graph", 2), bias_at(tmp_path / "eager", 2), 1e-2)
    main(["verify", "balance=quantile", "trainer.accelerator=cuda"])
