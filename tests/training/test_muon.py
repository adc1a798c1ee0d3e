import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from moe.commands.hydra_app import compose
from moe.errors import UserError
from moe.parallel.dtensor import shard_offsets, to_local
from moe.parallel.meshes import build_meshes
from moe.runs.checkpoint import Progress, load_checkpoint, save_checkpoint
from moe.runs.state import training_state
from moe.training.building import materialize, outline_decoder
from moe.training.optim.build import build_optimizer
from moe.training.resolve import unplanned
from tests.support import SMALL, assert_close, train, without_timing

# Steps as large as the weights, so that neither hides the other.
MUON = ["optim=muon", "optim.lr=0.1", "topk.k=2", "trainer.precision=fp32"]


def configure(*overrides):
    return unplanned(compose([*SMALL, *MUON, *" ".join(overrides).split()]))


def build(config):
    model = outline_decoder(config, 50)
    meshes = build_meshes(config.layout, "cpu") if config.layout.sharded else None
    return model, build_optimizer(model, config.optim, materialize(model, config, torch.device("cpu"), meshes))


def take_steps(model, optimizer, seeds):
    """With random gradients that are the same on every layout."""
    for seed in seeds:
        generator = torch.Generator().manual_seed(seed)
        for parameter in model.parameters():
            whole, parameter.grad = torch.randn(parameter.shape, generator=generator), torch.empty_like(parameter)
            to_local(parameter.grad).copy_(whole[place_of(parameter)])
        optimizer.step()


def place_of(tensor):
    return tuple(slice(at, at + size) for at, size in zip(shard_offsets(tensor), to_local(tensor).shape, strict=True))


def by_svd(matrix):
    """The iteration is a polynomial of each singular value."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


def matrices(name, tensor):
    if ".experts." not in name:
        return [tensor]
    return [part for expert in tensor for part in expert.chunk(2 if "gate_up" in name else 1)]


def is_muons(name):
    return name.endswith(("_proj", "_proj.weight"))


@pytest.mark.parametrize("family", ["glm45", "gpt_oss"])
def test_equals_svd_on_each_matrix_and_adamw_on_the_rest(family):
    model, optimizer = build(configure(f"moe={family}"))
    rest, adamw = build(configure(f"moe={family} optim=adamw"))
    expected = {name: each.detach().double() for name, each in model.named_parameters() if is_muons(name)}
    momenta = dict.fromkeys(expected, 0)
    for seed, lr in enumerate([0.1, 0.03, 0.2]):
        for group in (*optimizer.param_groups, *adamw.param_groups):
            group["lr"] = lr
        take_steps(model, optimizer, [seed])
        take_steps(rest, adamw, [seed])
        for name, weights in expected.items():
            grad = model.get_parameter(name).grad.double()
            momenta[name] = 0.95 * momenta[name] + grad
            for weight, step in zip(matrices(name, weights), matrices(name, grad + 0.95 * momenta[name]), strict=True):
                weight -= lr * (0.1 * weight + 0.2 * max(weight.shape) ** 0.5 * by_svd(step))
    assert_close(dict(model.named_parameters()), dict(rest.named_parameters()) | expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_equals_pytorchs_muon(dtype):
    model, optimizer = build(configure())
    optimizer.dtype = dtype
    ours = model.layers[0].mlp.up_proj.weight
    theirs = copy.deepcopy(ours)
    oracle = torch.optim.Muon([theirs], lr=0.1, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    for seed in range(3):
        take_steps(model, optimizer, [seed])
        theirs.grad = ours.grad.clone()
        oracle.step()
    assert_close(ours, theirs, 3e-2)  # PyTorch's iterates in bf16
    assert {tensor.dtype for tensor in training_state(model, optimizer).values()} == {torch.float32}


def test_an_idle_expert_only_decays():
    model, optimizer = build(configure())
    weights = model.layers[1].mlp.experts.down_proj
    before, weights.grad = weights.detach().clone(), torch.randn_like(weights)
    weights.grad[0] = 0
    optimizer.step()
    assert_close(weights[0], 0.99 * before[0])


def assert_same_shards(state, expected):
    for name, tensor in state.items():
        assert_close({name: to_local(tensor)}, {name: expected[name][place_of(tensor)]})


def step_save_and_resume(single, sharded, resharded, folder):
    """Returns whether any expert was sent to another rank."""
    alone = build(single)
    take_steps(*alone, range(3))
    expected = training_state(*alone)

    model, optimizer = build(sharded)
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
    take_steps(model, optimizer, range(2))
    save_checkpoint(folder, training_state(model, optimizer), Progress(2, {}, "", ""))
    resumed = build(resharded)
    load_checkpoint(folder, training_state(*resumed))
    for run in ((model, optimizer), resumed):
        take_steps(*run, [2])
        assert_same_shards(training_state(*run), expected)

    for name, parameter in model.named_parameters():
        parameter.grad = parameter.grad if ".experts." in name else None
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
        optimizer.step()
    return exchange.called


@pytest.mark.parametrize(
    ("shape", "layout", "experts_travel"),
    [
        ("", "parallel=hsdp", False),
        ("", "parallel=ep parallel.ep=2", False),  # strided
        ("moe=gpt_oss moe.num_experts=6", "parallel=ep parallel.ep=2", True),  # each expert's rows are divided
        ("moe.num_experts=2 model.hidden=33 model.head_dim=8", "parallel=ep parallel.ep=2", True),  # uneven
        ("moe.num_experts=3 model.hidden=5 model.head_dim=8", "parallel=fsdp", True),  # empty shards
    ],
)
def test_every_layout_steps_and_reshards_as_one_process(on_ranks, tmp_path, shape, layout, experts_travel):
    configs = [configure(shape, each) for each in ("", f"{layout} trainer.devices=4", "trainer.devices=4")]
    assert on_ranks(4, step_save_and_resume, *configs, tmp_path / "step") == [experts_travel] * 4


def test_a_run_learns_and_resumes_exactly(tmp_path):
    rows = without_timing(train(tmp_path / "whole", "optim=muon", "trainer.checkpoint_every=2"))
    resumed = train(tmp_path / "rest", "optim=muon", f"resume={tmp_path}/whole/checkpoints/step-00000002")
    assert rows[-1]["train/loss"] < rows[0]["train/loss"]
    assert without_timing(resumed)[-2:] == rows[-2:]


@pytest.mark.parametrize("override", ["optim.momentum=1.0", "optim.newton_schulz_steps=0", "optim.update_rms=0.0"])
def test_mistakes_are_named(override):
    with pytest.raises(UserError, match=override):
        compose(["optim=muon", override])
