"""The fast step: kept bf16 weights, gradients summed in place, our optimizers' kernels, and the CUDA graph."""

import functools
import json
from unittest import mock

import pytest
import torch

from moe.commands.hydra_app import compose
from moe.commands.main import main
from moe.experts.sonicmoe import public
from moe.experts.sonicmoe.loading import load_sonic
from moe.model.decoder import Decoder
from moe.plan.plan import make_plan
from moe.runs.checkpoint import TensorReader
from moe.runs.paths import checkpoints_in
from moe.training.precision import MixedPrecision
from tests.kernels.interpreter import fusing_on_cpu, start_interpreter
from tests.support import SMALL, assert_close, train, without_timing

GPU = "trainer.accelerator=cuda backend=triton model.hidden=64 model.expert_width=32 data.micro_batch=4"
FAST = "trainer.grad_precision=bf16 trainer.cuda_graph=true"


def curves(rows):
    return {name: [row[name] for row in rows] for name in ("train/loss", "train/aux_loss", "train/grad_norm")}


def precision_of(*overrides):
    return MixedPrecision(compose([*SMALL, "trainer.precision=bf16", *overrides]))


@pytest.mark.parametrize(("sums", "tolerance"), [("fp32", 1e-6), ("bf16", 5e-3)])
def test_gradients_equal_autocasts(sums, tolerance):
    model, batches = Decoder(compose(SMALL), 256), torch.randint(256, (3, 2, 16))
    model.embed_tokens.requires_grad_(False)  # autocast would sum its rows in fp32, and we sum them in bf16

    def gradients(autocast):
        for tokens in batches:
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                logits = model(tokens).logits
            logits.float().square().mean().backward()
        return {name: each.grad.clone() for name, each in masters.items() if each.grad is not None}

    masters = dict(model.named_parameters())
    expected = gradients(autocast=True)
    model.zero_grad()
    precision = precision_of(f"trainer.grad_precision={sums}")
    precision.attach(model)
    precision.zero_gradients()
    with precision.installed():
        assert_close(gradients(autocast=False), expected, tolerance)
    assert all(each is masters[name] for name, each in model.named_parameters())


def test_the_copies_follow_loaded_weights():
    model, precision = torch.nn.Linear(4, 4), precision_of()
    precision.attach(model)
    for state in (torch.nn.Linear(4, 4).state_dict() for _ in range(2)):
        model.load_state_dict(state)
        with precision.installed():
            assert torch.equal(model.weight, state["weight"].bfloat16())


def _train_interpreted(folder, *overrides):
    with mock.patch("moe.experts.triton.triton_unsupported_reason", return_value=None):
        return train(folder, *overrides)


@pytest.mark.slow
def test_an_interpreted_run_continues_a_plain_one_and_back(tmp_path):
    pytest.importorskip("triton", minversion="3.7")
    tiny = "moe=mixtral moe.num_experts=3 model.layers=1 model.dense_layers=0 model.hidden=16 data.seq_len=4"
    tiny += " data.global_batch=2 data.micro_batch=1 data.max_val_tokens=4 trainer.precision=bf16 optim.decay_steps=4"
    expected, folder = train(tmp_path / "plain", *tiny.split(), "trainer.max_steps=4"), tmp_path / "mixed"
    train(folder, *tiny.split(), "trainer.max_steps=1")
    ours = *tiny.split(), f"resume={folder}", "trainer.max_steps=3", "backend=triton", "trainer.grad_precision=bf16"
    with start_interpreter() as process:
        process.submit(fusing_on_cpu, functools.partial(_train_interpreted, folder, *ours)).result()
    rows = train(folder, *tiny.split(), f"resume={folder}", "trainer.max_steps=4")
    assert_close(curves(rows), curves(expected), 5e-3)


def test_a_run_that_cannot_have_the_speed_ups_says_so(tmp_path, capsys):
    train(tmp_path, *FAST.split(), "trainer.max_steps=1")
    trainer, output = json.loads((tmp_path / "run.json").read_text())["config"]["trainer"], capsys.readouterr().out
    assert (trainer["grad_precision"], trainer["cuda_graph"]) == ("fp32", False)
    assert "Summing gradients in fp32" in output and "without a CUDA graph" in output


@pytest.mark.parametrize(("sequences", "size"), [(32, 2), (36, 4)])
def test_more_than_eight_micro_batches_are_summed_in_fp32(sequences, size):
    config = compose(["recipe=glm45_2b", "trainer.accelerator=cuda", f"data.global_batch={sequences}"])
    plan, gates = make_plan(config, config.model.vocab_size), 11 * 160 * 1024
    assert plan.memory.parts["gradients"] == size * (plan.params_total - gates) + 4 * gates


@pytest.mark.gpu
@pytest.mark.parametrize(
    "overrides",
    [
        "",
        "model.recompute=true data.micro_batch=8 trainer.val_every=2",
        "moe.capacity_factor=1.0 moe.pad_to_capacity=true",
        "moe=deepseek_v3 model.kv_rank=16 model.qk_norm=none model.qkv_bias=false model.kv_heads=null",
        "moe=gpt_oss",
        "balance=global_aux",
        "balance=global_aux balance.global_counts=running +balance.schedule.aux_coeff=[[1,1000],[8,0]]",
        "optim=muon",
        "optim.freeze=[experts,embedding,router]",
        "backend=grouped_mm",
        "backend=sonicmoe",
        "backend=sonicmoe optim=muon model.recompute=true",
        "trainer.precision=fp32",
        "model.compile=true",
        "model.compile=true model.recompute=true",
    ],
)
def test_the_fastest_step_tracks_the_reference(tmp_path, overrides):
    # At ten times this rate the gradient spikes, and one rerouted token then changes its norm by a quarter.
    settings = [*GPU.split(), "trainer.max_steps=8", "optim.lr=0.001", *overrides.split()]
    rows = train(tmp_path / "fast", *settings, *FAST.split())
    expected = train(tmp_path / "plain", *settings, "backend=reference", "model.compile=false")
    assert_close(curves(rows), curves(expected), 1e-2)
    assert_close(rows[-1]["val/loss"], expected[-1]["val/loss"], 5e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "overrides", ["", "optim=muon balance=global_aux +balance.schedule.aux_coeff=[[1,1000],[6,0]]"]
)
def test_neither_the_graph_nor_a_resume_changes_a_bit(tmp_path, overrides):
    settings = [*GPU.split(), *FAST.split(), *overrides.split(), "optim.decay_steps=6", "trainer.val_every=3"]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):  # the others' backward uses atomics
        expected = train(tmp_path / "eager", *settings, "trainer.max_steps=6", "trainer.cuda_graph=false")
        train(tmp_path / "graph", *settings, "trainer.max_steps=3")
        rows = train(tmp_path / "graph", *settings, "trainer.max_steps=6", f"resume={tmp_path / 'graph'}")
    assert without_timing(rows) == without_timing(expected)
    eager, graph = (TensorReader(checkpoints_in(tmp_path / name)[-1]) for name in ("eager", "graph"))
    name = "model.layers.1.mlp.experts.down_proj"
    assert torch.equal(eager.read(name), graph.read(name))


@pytest.mark.gpu
def test_sonicmoes_slowest_path_can_be_recorded_too(monkeypatch):
    public.stop_tuning(load_sonic())
    monkeypatch.setattr("moe.experts.sonicmoe.backend.choose_path", lambda build, device: "masked")
    main(["verify", "recipe=glm45_2b", "backend=sonicmoe", "moe.capacity_factor=1.0"])
