"""One step with adapters: against plain autograd on merged matrices, and every layout against one process."""

import functools

import pytest
import torch

from moe.commands.hydra_app import compose
from moe.errors import UserError
from moe.model.decoder import Decoder
from moe.model.roles import described_parameters
from moe.plan.plan import GIB, make_plan
from moe.training.building import materialize, outline_decoder
from moe.training.optim.build import build_optimizer
from moe.training.resolve import resolve
from moe.verify.tracing import trace_step
from moe.verify.verification import judge, reference_config, trace_small_step
from tests.support import SMALL, assert_close

CPU = torch.device("cpu")
EP = "parallel=ep trainer.devices=2"


def configure(*overrides):
    return resolve(compose([*SMALL, "data.global_batch=4", "topk.k=4", "lora.rank=4", *" ".join(overrides).split()]))


def built(config):
    decoder = outline_decoder(config, 50)
    return decoder, materialize(decoder, config, CPU, None)


@pytest.mark.parametrize(
    "overrides",
    [
        "",
        "backend=reference model.recompute=true",
        "moe=gpt_oss topk.k=2 lora.rank=3",
        "model.kv_rank=8 model.q_rank=8",
    ],
)
def test_gradients_are_those_through_merged_matrices(overrides):
    config = configure("model.kv_heads=null model.qk_norm=none model.qkv_bias=false", overrides)
    adapted, tokens = built(config)[0], torch.randint(50, (2, 16))
    weights = dict(adapted.named_parameters())
    factors = {name: weight for name, weight in weights.items() if weight.requires_grad}
    for factor in factors.values():
        torch.nn.init.normal_(factor, std=0.05)
    merged = {name: weight for name, weight in weights.items() if name not in factors}
    for name in (name for name in merged if f"{name}_lora_a" in factors):
        merged[name] = merged[name] + 32 / config.lora.rank * factors[f"{name}_lora_b"] @ factors[f"{name}_lora_a"]

    def results(logits):
        gradients = torch.autograd.grad(logits.sin().sum(), list(factors.values()))
        return {"logits": logits, **dict(zip(factors, gradients, strict=True))}

    plain = torch.func.functional_call(Decoder(config.for_inference(), 50), merged, tokens)
    assert_close(results(adapted(tokens).logits), results(plain.logits))


def test_adapters_start_without_effect_on_the_weights_of_the_seed():
    tokens = torch.randint(50, (2, 16))
    adapted, plain = (built(configure(rank))[0] for rank in ("", "lora.rank=null"))
    assert torch.equal(adapted(tokens).logits, plain(tokens).logits)


@pytest.mark.parametrize(
    ("overrides", "adapted", "whole"),
    [
        ("", {"attention", "dense_mlp", "experts", "shared_experts"}, set()),
        ("lora.roles=attention lora.unfreeze=[router,norm]", {"attention"}, {"router", "norm"}),
        ("optim.freeze=[experts,dense_mlp]", {"attention", "shared_experts"}, set()),
    ],
)
def test_frozen_weights_are_held_once_in_bf16_with_no_state(overrides, adapted, whole):
    config = configure("trainer.precision=bf16", overrides)
    decoder, precision = built(config)
    optimizer = build_optimizer(decoder, config.optim, precision)
    precision.zero_gradients()
    trained = [each for each in described_parameters(decoder) if each.parameter.requires_grad]
    assert {each.role for each in trained if each.factor} == adapted
    assert {each.role for each in trained if not each.factor} == whole
    assert {each.parameter.dtype for each in trained} == {torch.float32}
    for each in described_parameters(decoder):
        if not each.factor and each.role not in whole:
            assert each.parameter.dtype == (torch.float32 if each.role == "router" else torch.bfloat16)
            assert each.parameter.grad is None and each.parameter not in {*precision.copies, *optimizer.state}


@functools.cache
def one_process(model):
    return trace_step(reference_config(configure(model)))


@pytest.mark.parametrize(
    ("layout", "model"),
    [
        ("parallel=fsdp trainer.devices=2", ""),
        (f"{EP} model.recompute=true", ""),
        (f"{EP} parallel.dispatcher=all_gather", "lora.roles=experts lora.unfreeze=router"),
        ("parallel=fsdp trainer.devices=2", "optim=muon moe.num_experts=5 lora.rank=3 model.tie_embeddings=true"),
        (EP, "optim=muon"),
    ],
)
def test_layouts_equal_one_process(on_ranks, layout, model):
    expected = one_process(model)
    assert all(gradient.any() for gradient in expected.gradients.values())
    assert bool(expected.bias_updates.any()) == ("router" in model)
    for trace in on_ranks(2, trace_step, configure(model, layout, "data.micro_batch=1")):
        assert_close(trace.gradients, expected.gradients)
        assert_close({name: trace.metrics[name] for name in expected.metrics}, expected.metrics)
        assert_close(trace.updates, expected.updates, 1e-3)  # as `moe verify` allows for Muon's iteration
        assert torch.equal(trace.bias_updates, expected.bias_updates)


def failures(config, trace):
    return [finding for finding in judge(config, trace) if not finding.passed]


def test_verify_passes_sharded_in_bf16(on_ranks):
    assert (
        failures(*on_ranks(2, trace_small_step, configure(EP, "trainer.precision=bf16 model.recompute=true"))[0]) == []
    )


@pytest.mark.parametrize("overrides", ["", "model.recompute=true optim=muon"])
def test_verify_passes_in_bf16(device, overrides):
    settings = f"lora.rank=16 trainer.precision=bf16 trainer.accelerator={device.type} {overrides}"
    assert failures(*trace_small_step(compose(settings.split()))) == []


def test_the_plan_counts_two_bytes_for_a_frozen_weight():
    config = compose(["model=qwen3_30b", "moe=qwen3", "lora.rank=16", "trainer.accelerator=cuda"])
    # Per layer: four attention matrices and 128 experts' two, by their inputs plus outputs.
    adapters = 48 * 16 * (2 * (2048 + 4096) + 2 * (2048 + 512) + 128 * (2048 + 1536 + 768 + 2048))
    state = make_plan(config, config.model.vocab_size).memory.state
    assert_close(state / GIB, (2 * 30.532e9 + 18 * adapters) / GIB, 1e-3)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("lora.rank=0", "lora.rank=0 must be"),
        ("lora.roles=router", "lora.roles=router is unknown"),
        ("lora.unfreeze=experts", "both have experts"),
        ("lora.roles=shared_experts moe.num_shared=0", "names no matrix"),
        ("lora.roles=experts optim.freeze=experts", "leaves nothing to train"),
    ],
)
def test_mistakes(overrides, words):
    with pytest.raises(UserError, match=words):
        built(configure(overrides))


def test_a_role_that_cannot_be_unfrozen_is_named():
    with pytest.warns(UserWarning, match="lora.unfreeze=head does nothing. A tied head trains with"):
        outline_decoder(configure("lora.unfreeze=head model.tie_embeddings=true"), 50)
