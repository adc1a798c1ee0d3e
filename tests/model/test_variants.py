"""Dense, tied and multi-token models through the whole trainer, on one process and on several."""

import json

import pytest
import torch

import moe
from moe.commands.main import main
from moe.verify.verification import judge, trace_small_step
from tests.data.corpora import PROSE, write
from tests.model.test_decoder import build
from tests.parallel.test_layouts import LAYOUTS, check, configure
from tests.support import SMALL, train, without_timing

GRANITE = "model.tie_embeddings=true model.embedding_scale=12 model.residual_scale=0.22 model.logit_scale=0.5"
GPT_OSS = "model.attention_sinks=true model.sliding_window=5 model.sliding_layers=[1] model.output_bias=true"
VARIANTS = {
    "dense": "model.dense=true model.tie_embeddings=true",
    "mtp": "model.mtp_depth=2 model.layers=4 model.moe_every=2 moe.shared_gate=true moe.shared_width=24",
}


def test_a_dense_baseline_has_the_active_parameters_but_for_the_gates():
    sparse, dense = (
        build("model.layers=5", "model.moe_every=2"),
        build("model.layers=5", "model.moe_every=2", "model.dense=true"),
    )
    assert [block.is_sparse for block in sparse.layers] == [False, True, False, True, False]
    gates = sum(layer.router.gate.weight.numel() for layer in sparse.moe_layers())
    assert dense.parameter_counts()[1] == sparse.parameter_counts()[1] - gates


@pytest.mark.parametrize(
    ("layout", "model"),
    [
        ("ep2", VARIANTS["dense"]),
        ("ep2", VARIANTS["mtp"]),
        ("ep2", f"{GRANITE} model.mtp_depth=1 model.recompute=true data.document_mask=true"),
        ("fsdp2", f"{GRANITE} {GPT_OSS}"),
    ],
)
def test_a_layout_equals_one_process(on_ranks, layout, model):
    check(on_ranks, LAYOUTS[layout], f"topk.k=4 {model}")


@pytest.mark.parametrize("model", [*VARIANTS.values(), f"{GRANITE} {GPT_OSS} trainer.precision=bf16"])
def test_verify_passes(model):
    config, trace = trace_small_step(configure(model))
    assert [finding for finding in judge(config, trace) if not finding.passed] == []


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_run_resumes_and_is_scored(variant, tmp_path, capsys):
    text = f"data.path={write(tmp_path / 'text.txt', PROSE)}"
    overrides = [*VARIANTS[variant].split(), text, "trainer.log_every=1", "optim.decay_steps=4", "trainer.val_every=2"]
    whole = train(tmp_path / "whole", *overrides, "trainer.max_steps=4")
    train(tmp_path / "run", *overrides, "trainer.max_steps=2")
    resumed = train(tmp_path / "run", *overrides, "trainer.max_steps=4", f"resume={tmp_path / 'run'}")
    assert without_timing(resumed) == without_timing(whole)
    layers = {name for name in whole[-1] if name.startswith("max_violation/")}
    assert layers == {f"max_violation/layer_{layer}" for layer in ((1, 3, 4, 5) if variant == "mtp" else ())}
    assert ("train/mtp_loss" in whole[-1]) == ("train/aux_loss" in whole[-1]) == (variant == "mtp")

    capsys.readouterr()
    main(["eval", str(tmp_path / "run"), text, "trainer.accelerator=cpu", "--json"])
    assert ("max_violation" in json.loads(capsys.readouterr().out)) == (variant == "mtp")
    assert moe.load_model(tmp_path / "run")(torch.tensor([[1, 2]])).isfinite().all()
    main(["plan", *SMALL, *overrides])
    if variant == "dense":
        with pytest.raises(SystemExit, match="is a dense model"):
            main(["eval", str(tmp_path / "run"), text, f"--page={tmp_path / 'page.html'}"])
