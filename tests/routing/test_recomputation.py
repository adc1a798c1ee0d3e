"""Recomputation repeats the choices of its first pass. tests/kernels has the same for the fused router."""

import pytest
import torch

import moe
from moe.kernels import recomputation
from tests.routing.ties import check_recomputation
from tests.support import assert_close, train


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_noise_in_the_recomputation_reroutes_and_drops_nothing_else(backend):
    check_recomputation("cpu", backend, capacity_factor=1.0)


def test_that_noise_would_turn_the_ties(monkeypatch):
    monkeypatch.setattr(recomputation, "once", lambda choose: choose())
    with pytest.raises(AssertionError, match="down_proj"):
        check_recomputation("cpu", None)


def test_each_of_several_passes_repeats_its_own_choices_as_often_as_asked():
    layer = moe.MoELayer(16, 8, moe=moe.MoEConfig(num_experts=6), topk=moe.TopKConfig(k=2))
    inputs, weights = torch.randn(2, 9, 16), dict(layer.named_parameters())

    def gradients(loss):
        return dict(zip(weights, torch.autograd.grad(loss, list(weights.values()), retain_graph=True), strict=True))

    expected = gradients(sum(layer(each)[0].square().sum() for each in inputs))
    loss = sum(recomputation.recompute(layer, each)[0].square().sum() for each in inputs)
    layer.router.selection_bias.normal_()  # a new choice would differ
    for _ in range(2):
        assert_close(gradients(loss), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_a_recomputed_run_in_a_cuda_graph_tracks_the_plain_one(tmp_path, compiled):
    settings = ["trainer.accelerator=cuda", "model.hidden=64", "model.expert_width=32", "data.micro_batch=1"]
    settings += ["trainer.cuda_graph=true", "moe.hash_layers=1"]
    rows = train(tmp_path / "again", *settings, "model.recompute=true", f"model.compile={compiled}")
    expected = train(tmp_path / "plain", *settings)
    for name in ("train/loss", "train/grad_norm"):
        assert_close([row[name] for row in rows], [row[name] for row in expected], 1e-2)
