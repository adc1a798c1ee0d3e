"""`trainer.precision=fp8` in whole runs: emulated on the CPU, interpreted, and on a GPU."""

import functools
from dataclasses import replace
from unittest import mock

import pytest
import torch

import moe
from moe.commands.hydra_app import compose
from moe.commands.main import main
from moe.errors import UserError
from moe.experts import reference
from moe.experts.fp8.keeping import KeptCasts
from moe.kernels.fp8.buffers import empty_casts
from moe.model.fp8.linear import Fp8Linear
from moe.plan.plan import make_plan
from moe.plan.rehearsal.rehearsing import rehearse, resolve_alone
from moe.runs.checkpoint import TensorReader
from moe.runs.paths import checkpoints_in
from moe.training.building import outline_decoder
from moe.training.resolve import resolve
from moe.verify.tracing import trace_step
from moe.verify.verification import judge, shrink
from tests.kernels.interpreter import fusing_on_cpu, start_interpreter
from tests.support import SMALL, assert_close, relative_error, train, without_timing
from tests.training.test_precision import FAST, GPU, curves
from tests.verify.test_verify import scaled_gradient

FP8 = "trainer.precision=fp8", "trainer.fp8_min_width=16"
PROJECTIONS = "trainer.fp8_attention_projections=true"
FEW = "moe.num_experts=4", "topk.k=2"

pytestmark = pytest.mark.filterwarnings("ignore:Experts of")


def configure(*overrides):
    return resolve(compose([*SMALL, *FP8, *FEW, *" ".join(overrides).split()]))


def test_only_experts_and_mlps_change_and_no_parameter_does():
    ours, plain = (outline_decoder(configure(f"trainer.precision={name}"), 256) for name in ("fp8", "bf16"))
    cast = {name for name, module in ours.named_modules() if getattr(module, "fp8", False)}
    assert cast == {
        name for name, _ in plain.named_modules() if ".mlp." in name and name.endswith(("_proj", ".experts"))
    }
    assert list(ours.state_dict()) == list(plain.state_dict())
    assert not any(module.kernels.allowed for module in ours.modules() if isinstance(module, Fp8Linear))


@pytest.mark.parametrize(("bias", "cast"), [("false", "qkvo"), ("true", "o")])
def test_attentions_projections_change_if_asked_and_without_a_bias(bias, cast):
    attention = outline_decoder(configure(PROJECTIONS, f"model.qkv_bias={bias}"), 256).layers[0].self_attn
    assert "".join(name[0] for name, each in attention.named_children() if isinstance(each, Fp8Linear)) == cast


def test_refuses_adapters_and_warns_of_narrow_experts():
    with pytest.raises(UserError, match=r"trainer.precision=fp8 does not work with lora.rank=4"):
        configure("lora.rank=4")
    with pytest.warns(UserWarning, match="32 x 16 are too narrow"):
        assert configure().backend.name == "reference"


def test_a_run_changes_precision_as_it_resumes_and_every_command_reads_it(tmp_path, capsys):
    settings, folder = (*FEW, "optim.decay_steps=6", "trainer.log_every=1", "trainer.precision=bf16"), tmp_path / "run"
    expected = train(tmp_path / "plain", *settings, "trainer.max_steps=6")
    train(folder, *settings, "trainer.max_steps=2")
    train(folder, *settings, *FP8, "trainer.max_steps=4", f"resume={folder}")
    assert "trainer.precision=fp8 (" in capsys.readouterr().out
    weights = TensorReader(checkpoints_in(folder)[-1]).read("model.layers.1.mlp.experts.down_proj")
    assert weights.dtype == torch.float32 and not torch.equal(weights, weights.bfloat16().float())
    main(["sample", str(folder), "--prompt", "a", "--tokens", "2"])
    main(["export", str(folder), str(tmp_path / "exported")])
    (tmp_path / "text.txt").write_text("def main():\n    pass\n")
    main(
        ["eval", str(folder), f"data.path={tmp_path / 'text.txt'}", "trainer.accelerator=cpu", "data.seq_len=16", *FP8]
    )

    rows = train(folder, *settings, "trainer.max_steps=6", f"resume={folder}")
    assert 0 < relative_error(curves(rows)["train/loss"], curves(expected)["train/loss"]) < 2e-3


def test_verify_passes_and_catches_a_planted_fault(own_parts):
    def faulty(hidden, ids, weights, experts, hints):
        return reference.compute(hidden, ids, weights, replace(experts, down=scaled_gradient(experts.down, 1.1)), hints)

    moe.register_backend("faulty", fp8=True)(faulty)
    with pytest.raises(SystemExit, match=r"differ from the reference in: gradient: experts, down\."):
        main(["verify", "trainer.accelerator=cpu", *FP8, *FEW, "backend.name=faulty"])


@pytest.mark.parametrize(
    "overrides",
    [
        "model.recompute=true optim=muon",
        f"{PROJECTIONS} model.qkv_bias=false model.recompute=attention",
        *(
            pytest.param(f"{layout} trainer.devices=2", marks=pytest.mark.slow)
            for layout in (
                "parallel=fsdp parallel.keep_unsharded=none",
                "parallel=fsdp parallel.keep_unsharded=all model.recompute=true",
                "parallel=ep optim=muon",
                "parallel=ep parallel.dispatcher=all_gather parallel.keep_unsharded=weights",
                "parallel=fsdp parallel.pp=2",
                "parallel=fsdp parallel.cp=2",
            )
        ),
    ],
)
def test_layouts_match_one_process(on_ranks, overrides):
    config = shrink(configure(overrides))
    trace = on_ranks(2, trace_step, config)[0] if config.layout.sharded else trace_step(config)
    assert [finding for finding in judge(config, trace) if not finding.passed] == []


TINY = (
    "backend=triton moe.num_experts=2 model.layers=1 model.dense_layers=0 model.hidden=16 data.seq_len=4 "
    "data.global_batch=2 data.micro_batch=1 data.max_val_tokens=4 optim.lr=0.03 optim.warmup_steps=0"
)


def interpreted(function, *arguments):
    pytest.importorskip("triton", minversion="3.7")
    with start_interpreter() as process:
        return process.submit(fusing_on_cpu, functools.partial(function, *arguments)).result()


def _trace_the_kernels():
    config = configure(TINY)
    return config, trace_step(config)


@pytest.mark.slow
def test_a_step_of_the_kernels_passes_verify():
    assert [finding for finding in judge(*interpreted(_trace_the_kernels)) if not finding.passed] == []


def _train_both_ways(folder):
    from moe.kernels.fp8 import casts

    settings = *FP8, *FEW, *TINY.split(), "trainer.max_steps=2"
    with mock.patch.object(casts, "fill_casts", wraps=casts.fill_casts) as fill:
        kept = train(folder / "kept", *settings)
        with mock.patch("moe.training.precision.KeptCasts", lambda *_: KeptCasts()):
            return kept, train(folder / "each_call", *settings), fill.call_count


@pytest.mark.slow
def test_casting_once_a_step_changes_no_bit(tmp_path):
    kept, each_call, casts = interpreted(_train_both_ways, tmp_path)
    assert without_timing(kept) == without_timing(each_call)
    assert casts == (2 + 3) * (2 + 1)  # the routed and the shared matrices, for two steps and one validation


def _casts_in_a_ranks_step():
    from moe.kernels.fp8 import casts

    counts = {}
    for keep in ("all", "weights", "none"):
        layout = f"parallel=ep trainer.devices=2 data.global_batch=4 parallel.keep_unsharded={keep}"
        config = resolve_alone(compose([*SMALL, *FP8, *FEW, *TINY.split(), *layout.split()]), 256)
        with mock.patch.object(casts, "fill_casts", wraps=casts.fill_casts) as fill:
            rehearse(config, 256, 0, 1)
        counts[keep] = fill.call_count
    return counts


@pytest.mark.slow
def test_a_rank_casts_the_weights_that_it_keeps_once_a_step():
    assert interpreted(_casts_in_a_ranks_step) == {"all": 2 + 3, "weights": 2, "none": 0}


@pytest.mark.parametrize("layout", ["", "parallel=fsdp trainer.devices=2 parallel.keep_unsharded=all"])
def test_the_plan_counts_the_kept_casts(layout):
    settings = [*SMALL, *FP8, *f"model.hidden=1024 model.expert_width=512 trainer.accelerator=cuda {layout}".split()]
    ours, plain = (make_plan(compose([*settings, f"trainer.precision={name}"]), 256) for name in ("fp8", "bf16"))
    modules = [module for module in ours.decoder.modules() if getattr(module, "fp8", False)]
    casts = [empty_casts(getattr(module, name)) for module in modules for name in module.matrices]
    assert ours.config.backend.name == "triton"
    assert_close(ours.memory.state - plain.memory.state, sum(each.nbytes for each in casts), 0.01)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "overrides",
    [
        "recipe=olmoe_6l",
        f"recipe=olmoe_6l {PROJECTIONS}",
        "recipe=glm45_2b",
        "recipe=glm45_2b optim=muon model.recompute=true",
        "recipe=glm45_2b model.compile=true",
        "recipe=glm45_2b parallel=fsdp",
        "recipe=glm45_2b parallel=ep trainer.devices=2 parallel.collectives=gloo",
    ],
)
def test_verify_passes_on_a_gpu(capsys, overrides):
    main(["verify", *overrides.split(), "trainer.precision=fp8"])
    output = capsys.readouterr().out
    print(output)
    assert "All match" in output and ("parallel" in overrides or "runs as a CUDA graph" in output)


@pytest.mark.gpu
def test_a_graph_reads_each_steps_casts(tmp_path):
    settings = [*GPU.split(), *FAST.split(), *FP8, "trainer.max_steps=6", "trainer.val_every=3"]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):  # the others' backward uses atomics
        expected = train(tmp_path / "eager", *settings, "trainer.cuda_graph=false")
        assert without_timing(train(tmp_path / "graph", *settings)) == without_timing(expected)
