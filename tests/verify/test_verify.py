from dataclasses import replace

import pytest

from moe.commands.main import main
from moe.experts import grouped_mm
from moe.experts.activations import Activation
from moe.training.module import LanguageModel
from tests.support import finish, start

SMALL = ["moe.num_experts=16", "trainer.accelerator=cpu"]


def verify(*overrides):
    return start("verify", *overrides, program=("-m", "moe"))


def test_a_layout_passes():
    output = finish(
        verify("moe=deepseek_v3", "model=glm45", "parallel=ep", "trainer.devices=2", "trainer.accelerator=cpu")
    )
    assert "shard 2, ep 2" in output and "gradient: gate" in output and "All match" in output


def scaled_gradient(tensor, factor):
    """The same value, so that no loss shows the fault."""
    return tensor.detach() + factor * (tensor - tensor.detach())


@pytest.mark.parametrize(("precision", "factor"), [("fp32", 1.001), ("bf16", 1.1), ("fp32", float("nan"))])
def test_a_planted_fault_is_caught(monkeypatch, precision, factor):
    def faulty(hidden, ids, weights, experts, hints, real=grouped_mm.compute):
        return real(hidden, ids, weights, replace(experts, down=scaled_gradient(experts.down, factor)), hints)

    main(["verify", *SMALL, f"trainer.precision={precision}"])
    monkeypatch.setattr(grouped_mm, "compute", faulty)
    with pytest.raises(SystemExit, match="diverged" if factor != factor else "gradient: experts, down"):
        main(["verify", *SMALL, f"trainer.precision={precision}"])


def test_a_faint_aux_loss_that_never_reaches_the_router_is_caught(monkeypatch):
    def detached(self, batch, real=LanguageModel.forward):
        loss, stats = real(self, batch)
        return loss, stats._replace(
            score_sums=stats.score_sums.detach()
        ) if self.config.backend.name != "reference" else stats

    monkeypatch.setattr(LanguageModel, "forward", detached)
    with pytest.raises(SystemExit, match="gradient: gate"):
        main(["verify", *SMALL, "trainer.precision=bf16"])


@pytest.mark.parametrize("activation", ["reglu", "clamped_swiglu"])
def test_a_kink_is_no_mismatch_but_a_missing_clamp_is(monkeypatch, activation):
    def smooth(hidden, ids, weights, experts, hints, real=grouped_mm.compute):
        return real(hidden, ids, weights, replace(experts, activation=Activation()), hints)

    arguments = ["verify", *SMALL, "trainer.precision=bf16", f"moe.activation={activation}"]
    main(arguments)
    monkeypatch.setattr(grouped_mm, "compute", smooth)
    with pytest.raises(SystemExit, match="gradient: experts, gate and up"):
        main(arguments)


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
