import math
import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from moe import MoEConfig, MoELayer, RouterConfig, TopKConfig
from tests.routing.tokens import A
from tests.support import ROOT, assert_close, relative_error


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
    assert not padded[0, 5:].any()


@pytest.mark.parametrize("value", [math.nan, math.inf, -3e38])
@pytest.mark.parametrize("backend", ["reference", "auto"])
def test_a_masked_position_affects_nothing_whatever_it_holds(device, backend, value):
    layer, mask = small_layer(backend=backend).to(device), torch.arange(9, device=device) < 5
    hidden, upstream = torch.randn(2, 9, 16, device=device)

    def results(hidden, mask, upstream):
        output, stats = layer(hidden.requires_grad_(), mask)
        loss = stats.aux_loss() + stats.z_loss()
        grads = torch.autograd.grad([output, loss], [hidden, *layer.parameters()], [upstream, torch.ones_like(loss)])
        return {"output": output[:5], "loss": loss, "hidden": grads[0][:5], **dict(enumerate(grads[1:]))}

    padded = results(hidden.masked_fill(~mask[:, None], value), mask, upstream.masked_fill(~mask[:, None], value))
    assert_close(padded, results(hidden[:5].clone(), None, upstream[:5]))


def test_given_experts_are_used_with_the_current_weights(device):
    layer, hidden = small_layer().to(device), torch.randn(2, 5, 16, device=device)
    ids = torch.rand(2, 5, 6, device=device).argsort()[..., :2]
    output, stats = layer(hidden, expert_ids=ids)
    weights = layer.router.gate(hidden).gather(-1, ids).softmax(-1)
    gate, up = torch.einsum("bsh,bskih->bski", hidden, layer.experts.gate_up_proj[ids]).chunk(2, -1)
    routed = torch.einsum("bsk,bski,bskhi->bsh", weights, F.silu(gate) * up, layer.experts.down_proj[ids])
    assert_close(output, routed + layer.shared_experts(hidden))
    assert torch.equal(stats.expert_ids, ids)
    with pytest.raises(ValueError, match=r"expert_ids and dropped of \[2, 5, 2\], but got \[2, 5, 1\]"):
        layer(hidden, expert_ids=ids[..., :1])


def test_a_layer_built_on_the_meta_device_starts_without_a_bias():
    with torch.device("meta"):
        layer = small_layer()
    for tensor in layer.to_empty(device="cpu").state_dict().values():
        tensor.fill_(math.nan)
    for module in layer.modules():
        getattr(module, "reset_parameters", lambda: None)()
    assert not layer.router.selection_bias.any() and layer(torch.randn(3, 16))[0].isfinite().all()


def test_an_assigned_bf16_state_leaves_the_bias_in_fp32():
    layer = small_layer()
    layer.router.selection_bias.fill_(0.5)
    layer.load_state_dict({name: tensor.bfloat16() for name, tensor in layer.state_dict().items()}, assign=True)
    layer.update_bias(torch.arange(6), 0.001)
    assert_close(layer.router.selection_bias, [0.501] * 3 + [0.499] * 3, 1e-7)


def test_only_a_reentrant_checkpoint_gets_a_warning():
    layer, hidden = small_layer(), torch.randn(3, 16, requires_grad=True)
    with pytest.warns(UserWarning, match="no gradient.*use_reentrant=False"):
        checkpoint(layer, hidden, use_reentrant=True)
    with warnings.catch_warnings(action="error"):
        checkpoint(layer, hidden, use_reentrant=False)
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                layer(hidden)


def test_peft_adapts_the_experts_as_their_merged_weights_would():
    peft = pytest.importorskip("peft")
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    lora = peft.LoraConfig(r=2, target_modules=[], target_parameters=targets, init_lora_weights=False)
    layer, hidden = small_layer(), torch.randn(7, 16)
    before = layer(hidden)[0]
    adapted = peft.get_peft_model(layer, lora)
    output = adapted(hidden)[0]
    assert_close(output, adapted.merge_and_unload()(hidden)[0])
    assert relative_error(output, before) > 0.01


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
