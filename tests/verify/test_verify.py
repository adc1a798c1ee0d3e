from dataclasses import replace

import pytest

import moe
from moe.commands.main import main
from moe.experts import grouped_mm
from moe.experts.activations import Activation
from moe.registry import OPTIMIZERS
from moe.training.module import LanguageModel
from moe.training.optim.adamw import AdamW
from moe.training.step.runners import CudaGraphStep
from tests.support import finish, start

SMALL = ["moe.num_experts=16", "trainer.accelerator=cpu"]


def verify(*overrides):
    return start("verify", *overrides, program=("-m", "moe"))


@pytest.mark.slow
def test_a_layout_passes():
    output = finish(
        verify("moe=deepseek_v3", "model=glm45", "parallel=ep", "trainer.devices=2", "trainer.accelerator=cpu")
    )
    assert "shard 2, ep 2" in output and "gradient: gate" in output and "All match" in output


def scaled_gradient(tensor, factor):
    """The same value, so that no loss shows the fault."""
    return tensor.detach() + factor * (tensor - tensor.detach())


@pytest.mark.parametrize(("precision", "factor"), [("fp32", 1.001), ("bf16", 1.1), ("fp32", float("nan"))])
def test_a_planted_fault_is_caught(own_parts, precision, factor):
    def faulty(hidden, ids, weights, experts, hints, real=grouped_mm.compute):
        return real(hidden, ids, weights, replace(experts, down=scaled_gradient(experts.down, factor)), hints)

    main(["verify", *SMALL, f"trainer.precision={precision}"])
    moe.register_backend("faulty")(faulty)
    with pytest.raises(SystemExit, match="diverged" if factor != factor else "gradient: experts, down"):
        main(["verify", *SMALL, f"trainer.precision={precision}", "backend.name=faulty"])


def test_a_faint_aux_loss_that_never_reaches_the_router_is_caught(monkeypatch):
    def detached(self, batch, *arguments, real=LanguageModel.forward, **options):
        output = real(self, batch, *arguments, **options)
        cut = output._replace(stats=output.stats._replace(score_sums=output.stats.score_sums.detach()))
        return output if self.config.backend.name == "reference" else cut

    monkeypatch.setattr(LanguageModel, "forward", detached)
    with pytest.raises(SystemExit, match="gradient: gate"):
        main(["verify", *SMALL, "trainer.precision=bf16"])


@pytest.mark.parametrize("activation", ["reglu", "clamped_swiglu"])
def test_a_kink_is_no_mismatch_but_a_missing_clamp_is(own_parts, activation):
    def smooth(hidden, ids, weights, experts, hints, real=grouped_mm.compute):
        return real(hidden, ids, weights, replace(experts, activation=Activation()), hints)

    arguments = ["verify", *SMALL, "trainer.precision=bf16", f"moe.activation={activation}"]
    main(arguments)
    moe.register_backend("smooth")(smooth)
    with pytest.raises(SystemExit, match="gradient: experts, gate and up"):
        main([*arguments, "backend.name=smooth"])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "layout",
    [
        "parallel=fsdp",
        "parallel=ep trainer.devices=2 parallel.collectives=gloo",
        "parallel=ep trainer.devices=2 parallel.collectives=gloo parallel.dispatcher=all_gather",
    ],
)
def test_sonicmoe_on_dtensors(layout):
    output = finish(verify("backend=sonicmoe", *layout.split()))
    print(output)
    assert "in bf16 on cuda" in output and "All match" in output


@pytest.mark.parametrize("optim", ["adamw", "muon"])
def test_a_wrong_update_is_caught(monkeypatch, optim):
    arguments = ["verify", *SMALL, "trainer.precision=bf16", f"optim={optim}"]
    main(arguments)

    def too_far(self, closure=None, real=AdamW.step):
        for group in self.param_groups:
            group["lr"] *= 1.2 if self.kernels.allowed else 1
        return real(self, closure)

    # On its own class: PyTorch would copy a base's `step` there, and every later test would inherit the fault.
    monkeypatch.setattr(OPTIMIZERS[optim].function, "step", too_far)
    with pytest.raises(SystemExit, match=r"differ from the reference in: update of the weights\."):
        main(arguments)


def test_copies_that_miss_the_update_are_caught(monkeypatch):
    monkeypatch.setattr("moe.training.precision.version", lambda master: 0)
    with pytest.raises(SystemExit, match="stale bf16 copies"):
        main(["verify", *SMALL, "trainer.precision=bf16"])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "overrides",
    [
        "moe=glm45 backend=sonicmoe",
        "recipe=glm45_2b",
        "recipe=glm45_2b backend=sonicmoe",
        "recipe=glm45_2b backend=grouped_mm",
        "recipe=glm45_2b optim=muon",
        "recipe=olmoe_6l optim=muon",
        "recipe=glm45_2b balance=global_aux balance.global_counts=running",
        "recipe=glm45_2b balance=global_aux moe.capacity_factor=1.0",
        "recipe=glm45_2b optim.freeze=[experts,embedding]",
        "recipe=small_gpu",
    ],
)
def test_the_fast_step_passes(capsys, overrides):
    main(["verify", *overrides.split()])
    output = capsys.readouterr().out
    print(output)
    assert "runs as a CUDA graph" in output and "Summing gradients in fp32" not in output and "All match" in output


@pytest.mark.gpu
def test_a_graph_that_misses_its_next_input_is_caught(monkeypatch):
    def stuck(self, work, batch, real=CudaGraphStep.run):
        recording = self._recordings.get(work)
        return real(self, work, batch._replace(targets=None) if recording and recording.graph else batch)

    monkeypatch.setattr(CudaGraphStep, "run", stuck)
    with pytest.raises(SystemExit, match="gradient: head"):
        main(["verify", "recipe=glm45_2b"])


@pytest.mark.parametrize("masks", ["data.document_mask=true", "data.format=chat"])
def test_documents_that_see_each_other_are_caught(monkeypatch, device, masks):
    def leaking(self, batch, *arguments, real=LanguageModel.forward, **options):
        is_reference = self.config.backend.name == "reference"
        return real(self, batch if is_reference else batch._replace(documents=None), *arguments, **options)

    arguments = ["verify", *SMALL, f"trainer.accelerator={device.type}", masks, "model.recompute=true"]
    main(arguments)
    monkeypatch.setattr(LanguageModel, "forward", leaking)
    with pytest.raises(SystemExit, match="gradient: attention"):
        main(arguments)
