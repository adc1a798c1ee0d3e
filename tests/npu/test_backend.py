"""`backend=npu` through the double. tests/experts/test_backends.py checks what each call computes."""

import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch

from moe.commands.hydra_app import compose
from moe.commands.main import main
from moe.errors import UserError
from moe.kernels import pypto_gate
from moe.registry import BACKENDS
from moe.runs import checkpoint
from moe.runs.state import random_state, restore_state, training_state
from moe.training import run
from moe.training.launch.console import configure_console
from moe.training.launch.devices import resolve_device
from moe.training.resolve import resolve
from tests.experts.cases import make_problem, solve
from tests.npu.double import OPERATORS
from tests.npu.stand_in import npu_stand_in
from tests.npu.wheel import layout, replay
from tests.support import ROOT, SMALL, assert_close, read_rows, without_timing

PADDED = "moe.capacity_factor=0.9 moe.pad_to_capacity=true"
EP = "parallel=ep trainer.devices=2"
BY_MAP, BY_INDEX = "npu_moe_token_permute_with_routing_map", "npu_moe_token_permute"


def configure(overrides):
    # By position, since a run of spaces gives tokens whose scores differ only by rounding.
    return resolve_device(compose([*SMALL, "topk.k=4", "moe.drop_by=position", *overrides.split()]))


def train_with_double(job, config):
    with npu_stand_in() as module:
        run.train(job, config)
    return {(call.name, call.kwargs.get("drop_and_pad", False)) for call in module.calls if "_permute" in call.name}


@pytest.mark.parametrize(
    ("overrides", "permutes"),
    [
        ("", {(BY_MAP, False)}),
        (PADDED, {(BY_MAP, True)}),
        ("moe.capacity_factor=0.9", set()),
        ("moe=gpt_oss backend.permute_fusion=false", set()),
        (EP, {(BY_INDEX, False)}),
        (f"{EP} {PADDED}", {(BY_MAP, True)}),
        (f"{EP} parallel.dispatcher=all_gather", set()),
    ],
)
def test_a_whole_run_equals_the_reference(on_ranks, tmp_path, overrides, permutes):
    config = configure(f"backend=npu data.micro_batch=4 {overrides}")
    jobs = [run.Job(tmp_path / name, []) for name in ("npu", "reference")]
    used = on_ranks(2, train_with_double, jobs[0], config)[0] if EP in overrides else train_with_double(jobs[0], config)
    run.train(jobs[1], configure(f"backend=reference data.micro_batch=4 {overrides} parallel=single trainer.devices=1"))
    assert used == permutes
    for row, expected in zip(*(without_timing(read_rows(job.folder)) for job in jobs), strict=True):
        assert_close(row, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_call_binds_to_the_real_wheel(dtype):
    with npu_stand_in() as module:
        for transposed in (False, True):
            problem = make_problem(sentinels=0.3, transposed=transposed).to("cpu", dtype)
            for hints in ({}, {"max_slots": 290}, {"capacity": 70}, {"fuse_permute": False}):
                solve(BACKENDS["npu"], problem, **hints)
    assert {call.name for call in module.calls} == {operator.__name__ for operator in OPERATORS}
    for call in module.calls:
        assert layout(replay(call)) == layout(call.outputs)


def test_without_an_npu_it_stops_at_once(tmp_path):
    with pytest.raises(SystemExit, match=r"needs an Ascend NPU(?s:.*)backend=grouped_mm will run"):
        main(["train", "backend=npu", "trainer.accelerator=cpu", f"hydra.run.dir={tmp_path}/run"])
    with pytest.raises(SystemExit, match="sees no NPU"):
        main(["train", "trainer.accelerator=npu", f"hydra.run.dir={tmp_path}/run"])
    assert not list(tmp_path.iterdir()) and "torch_npu" not in sys.modules


@pytest.mark.parametrize(
    ("overrides", "stack", "remedy"),
    [
        ("", {"routing_map_ops": False}, "release 7.2 or later"),
        ("", {"cann": "8.2.RC1"}, "this is 8.2.RC1. Upgrade CANN"),
        ("", {"cann": "8.3.RC1.alpha002"}, "Upgrade CANN"),
        ("", {"cann": ""}, "Upgrade CANN"),
        (f"{EP} parallel.dispatcher=all_gather", {}, "Set parallel.dispatcher=all_to_all"),
        ("moe.capacity_factor=1.25", {}, "Set moe.pad_to_capacity=true"),
    ],
)
def test_fusion_that_cannot_be_had(overrides, stack, remedy, capsys):
    configure_console()
    with npu_stand_in(**stack):
        with pytest.raises(UserError, match=remedy):
            resolve(configure(f"backend.permute_fusion=true {overrides}"))
        assert resolve(configure(overrides)).backend.permute_fusion == "false"
    assert remedy in capsys.readouterr().out


@pytest.mark.parametrize("cann", ["8.3.RC1", "8.5.0", "9.2.0", "10.0.0"])
def test_auto_takes_the_npu_and_fuses(cann):
    with npu_stand_in(cann=cann):
        backend = resolve(configure(f"{EP} {PADDED}")).backend
    assert (backend.name, backend.permute_fusion) == ("npu", "true")


@pytest.mark.parametrize("option", ["backend.permute_fusion=true", "backend.gate=pypto"])
def test_npu_options_are_refused_elsewhere(option):
    with pytest.raises(UserError, match="is an option of backend=npu"):
        resolve(configure(option))


def test_the_pypto_gate_is_checked_and_then_trains(tmp_path, monkeypatch):
    monkeypatch.delenv("ASCEND_HOME_PATH", raising=False)
    with npu_stand_in(), pytest.raises(UserError, match=r"simulation mode.*backend.gate=matmul"):
        resolve(configure("backend.gate=pypto"))

    token_counts = []

    def kernel(hidden, weight, out):
        token_counts.append(len(hidden))
        torch.mm(hidden, weight.T, out=out)

    monkeypatch.setattr(pypto_gate, "_require_hardware", lambda device: None)
    monkeypatch.setattr(pypto_gate, "_cached_kernel", lambda *sizes: kernel)
    with npu_stand_in() as module:
        module.get_npu_format, module.npu.device = lambda tensor: 2, nullcontext
        losses = [
            run.train(run.Job(tmp_path / gate, []), configure(f"moe=gpt_oss backend.gate={gate}"))
            for gate in ("pypto", "matmul")
        ]
    assert token_counts[:4] == [259, 128, 1, 8 * 16]
    assert_close(*losses)


def test_an_accelerators_random_state_is_saved_and_restored(tmp_path, monkeypatch):
    class Generator:
        type, state = "npu", torch.arange(16, dtype=torch.uint8)

        def get_rng_state(self, device):
            return self.state.clone()

        def set_rng_state(self, state, device):
            self.state = state

    device = Generator()
    monkeypatch.setattr(torch, "get_device_module", lambda device: device)
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    saved = training_state(model, optimizer) | random_state(device)
    checkpoint.save_checkpoint(tmp_path / "saved", saved, checkpoint.Progress(1, {}, "", ""))
    expected, device.state = torch.rand(3), torch.zeros(16, dtype=torch.uint8)
    restore_state(tmp_path / "saved", model, optimizer, device)
    assert torch.equal(torch.rand(3), expected) and device.state.tolist() == list(range(16))


# Naming the device type cannot be undone, so this runs in a process of its own.
LIGHTNING_ON_TWO_NPUS = """
import os, torch, torch.distributed as dist
from unittest import mock
from moe.commands.hydra_app import compose
from moe.training.resolve import resolve
from moe.training.launch import ranks as launch
from moe.training import strategy
from tests.npu.stand_in import npu_stand_in

with npu_stand_in() as module:
    torch.utils.rename_privateuse1_backend("npu")
    module.npu.device_count, module.npu.set_device = lambda: 2, print

    def describe(config):
        trainer = strategy.build_trainer(config, [])
        backend = resolve(config).backend.name
        print(trainer.accelerator.name(), trainer.strategy.root_device, config.trainer.precision, backend)

    launch.launch(describe, compose())
    os.environ.update(WORLD_SIZE="2", RANK="1", LOCAL_RANK="1", GROUP_RANK="0")
    with (
        mock.patch.object(torch, "get_device_module", lambda device: module.npu),
        mock.patch.object(dist, "init_process_group", lambda backend, **options: print(backend)),
        mock.patch.object(dist, "destroy_process_group"),
    ):
        launch.launch(describe, compose(["parallel=ep"]))
"""


def test_lightning_is_given_the_npu_and_hccl():
    hidden_gpus = "import os; os.environ['CUDA_VISIBLE_DEVICES'] = ''"
    output = subprocess.check_output([sys.executable, "-c", hidden_gpus + LIGHTNING_ON_TWO_NPUS], cwd=ROOT, text=True)
    assert output.splitlines() == ["npu npu:0 bf16 npu", "npu:1", "hccl", "npu npu:1 bf16 npu"]
