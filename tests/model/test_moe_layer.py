import subprocess
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from moe import MoEConfig, MoELayer, RouterConfig, TopKConfig
from tests.routing.tokens import A
from tests.support import ROOT, assert_close


def small_layer(**options):
    return MoELayer(16, 8, moe=MoEConfig(num_experts=6, num_shared=1), topk=TopKConfig(k=2), **options)


@pytest.mark.parametrize("wrap", ["plain", "recomputed", "compiled"])
def test_the_aux_loss_reaches_the_router(wrap):
    layer = MoELayer(2, 4, moe=MoEConfig(num_experts=2), topk=TopKConfig(k=1), router=RouterConfig(renormalize=False))
    torch.nn.init.eye_(layer.router.gate.weight)
    call = {
        "plain": layer,
        "recomputed": lambda hidden: checkpoint(layer, hidden, use_reentrant=False),
        "compiled": torch.compile(layer, fullgraph=True, backend="aot_eager"),
    }[wrap]
    logits = torch.tensor([A, A], requires_grad=True)
    aux = call(logits)[1].aux_loss()
    (0.01 * aux).backward()
    assert_close(aux, 1.5)
    assert_close(logits.grad, [[0.001875, -0.001875]] * 2)


def test_recomputation_keeps_the_experts_of_tied_tokens(device):
    layer, hidden = small_layer().to(device), torch.randn(40, 16, device=device, requires_grad=True)
    torch.nn.init.zeros_(layer.router.gate.weight)
    chosen = []
    layer.router.register_forward_hook(lambda module, inputs, routing: chosen.append(routing.expert_ids))
    checkpoint(layer, hidden, use_reentrant=False)[0].sum().backward()
    assert len(chosen) == 2 and torch.equal(*chosen)


def test_padding_changes_nothing_for_real_tokens():
    layer, hidden = small_layer(), torch.randn(1, 9, 16)
    (padded, padded_stats), (real, stats) = layer(hidden, torch.arange(9)[None] < 5), layer(hidden[0, :5])
    assert_close(padded[0, :5], real)
    assert torch.equal(padded_stats.counts, stats.counts)
    assert_close(padded[0, 5:], layer.shared_experts(hidden[0, 5:]))


@pytest.mark.parametrize("shape", [(0, 16), (2, 0, 16), (0, 3, 16), (1, 16), (2, 3, 4, 16)])
def test_any_token_count(shape):
    layer, hidden = small_layer(), torch.randn(shape)
    output, stats = layer(hidden)
    (output.sum() + stats.aux_loss()).backward()
    assert output.shape == shape and stats.counts.sum() == 2 * hidden.numel() // 16
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())


def test_auto_falls_back_for_float64():
    layer, hidden = small_layer(), torch.randn(5, 16)
    expected = layer(hidden)[0]
    assert_close(layer.double()(hidden.double())[0], expected)


def test_mistakes_are_explained():
    with pytest.raises(ValueError, match="Choose one of: auto"):
        small_layer(backend="fastest")
    with pytest.raises(ValueError, match=r"\[B, S, 16\].*\[3, 15\]"):
        small_layer()(torch.randn(3, 15))
    with pytest.raises(ValueError, match="backend=sonicmoe cannot run"):
        small_layer(backend="sonicmoe")(torch.randn(3, 16))


def test_the_layer_imports_no_training_library():
    code = (
        "import sys; from moe import MoELayer; print({'hydra', 'omegaconf', 'lightning', 'wandb'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).strip() == "set()"
