"""Pipelines and divided sequences against one process: the losses, every raw gradient, validation and resuming."""

import itertools
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moe.commands.hydra_app import compose
from moe.errors import UserError
from moe.model.stages import even_sizes, pipeline_stages
from moe.training import run, strategy
from moe.training.building import materialize, outline_decoder
from moe.training.launch.devices import resolve_device
from moe.verify.verification import judge, trace_small_step
from tests.parallel.test_layouts import BALANCES, check, configure
from tests.support import SMALL, assert_close, read_rows, train, without_timing

PP2, CP2 = "parallel.pp=2 trainer.devices=2", "parallel.cp=2 trainer.devices=2"
INTERLEAVED = f"{PP2} parallel.pp_interleave=2"
PP4, CP4 = "parallel.pp=4 trainer.devices=4", "parallel.cp=4 trainer.devices=4"
PP2_EP2 = "parallel=ep parallel.pp=2 trainer.devices=4"
CP2_EP2 = "parallel=ep parallel.ep=2 parallel.cp=2 trainer.devices=4"
PP2_CP2 = "parallel.pp=2 parallel.cp=2 trainer.devices=4"

FIVE_BLOCKS = "model.layers=5 model.heads=4 model.kv_heads=2 data.global_batch=4"
SEQUENCE, GLOBAL = (f"{FIVE_BLOCKS} {BALANCES[scope]}" for scope in ("sequence", "global"))
# All that reaches across stages or across the parts of a sequence.
ENTANGLED = (
    f"{SEQUENCE} model.tie_embeddings=true model.mtp_depth=2 moe.hash_layers=1 data.document_mask=true "
    "model.attention_sinks=true model.sliding_window=6"
)
LATENT = "model.kv_rank=16 model.qk_norm=none model.qkv_bias=false model.heads=4 model.kv_heads=null topk.k=4"


@pytest.mark.parametrize("layout", [PP2, INTERLEAVED, CP2, CP4, PP2_EP2, CP2_EP2, PP2_CP2])
def test_equals_one_process(on_ranks, layout):
    assert check(on_ranks, layout, SEQUENCE).bias_updates.any()


@pytest.mark.parametrize(
    ("layout", "model"),
    [
        (f"{PP2_CP2} parallel.pp_interleave=2 model.recompute=true", ENTANGLED),
        (f"{PP4} parallel.pp_layers=[1,2,1,1] parallel.keep_unsharded=all", ENTANGLED),  # the first stage is dense
        (f"{PP2_EP2} parallel.pp_interleave=2 parallel.keep_unsharded=all", GLOBAL),
        (f"{PP2_EP2} parallel.dispatcher=all_gather parallel.max_load=1 parallel.pp_layers=[1,4]", SEQUENCE),
        (f"{PP2_CP2} parallel.pp_interleave=2 parallel.replicate=2 parallel.keep_unsharded=weights", GLOBAL),
        (INTERLEAVED, GLOBAL),
        (CP2, f"{LATENT} data.document_mask=true"),
        (CP2, "balance=aux balance.scope=micro_batch balance.aux_coeff=0.1 data.micro_batch=1 topk.k=4"),
        (INTERLEAVED, f"{GLOBAL} balance.global_counts=running data.micro_batch=1"),
    ],
)
def test_other_settings_equal_one_process(on_ranks, layout, model):
    check(on_ranks, layout, model)


@pytest.mark.parametrize(
    "overrides",
    [
        f"{PP2_CP2} optim=muon balance=quantile trainer.precision=bf16 data.format=chat",
        f"{INTERLEAVED} model.layers=4 lora.rank=4 model.tie_embeddings=true",
    ],
)
def test_verify(on_ranks, overrides):
    config = configure(overrides, "data.micro_batch=1")
    findings = judge(*on_ranks(config.trainer.devices, trace_small_step, config)[0])
    assert [finding for finding in findings if not finding.passed] == []


@pytest.mark.parametrize(
    "model",
    [
        "",
        pytest.param("optim=muon model.tie_embeddings=true model.mtp_depth=1 balance=quantile", marks=pytest.mark.slow),
    ],
)
def test_a_run_moves_between_a_pipeline_and_one_process(on_ranks, tmp_path, model):
    settings = [*f"{FIVE_BLOCKS} {model}".split(), "topk.k=4", "optim.decay_steps=5", "trainer.val_every=1"]
    settings += ["data.micro_batch=1", "data.max_val_tokens=40"]
    expected = without_timing(train(tmp_path / "straight", *settings, "trainer.max_steps=5"))
    folder = tmp_path / "moved"
    for last, layout in enumerate([PP2_EP2, "", PP2_EP2, f"{PP2_CP2} parallel.pp_interleave=2", ""], 1):
        own = [*settings, *layout.split(), f"trainer.max_steps={last}", *[f"resume={folder}"] * (last > 1)]
        config, job = resolve_device(compose([*SMALL, *own])), run.Job(folder, [])
        on_ranks(4, run.train, job, config) if layout else run.train(job, config)
    for row, straight in zip(without_timing(read_rows(folder)), expected, strict=True):
        assert_close({name: row[name] for name in straight}, straight)


def held_names(config):
    decoder = outline_decoder(config, 256)
    materialize(decoder, config, torch.device("cpu"), strategy.build_meshes(config.layout, "cpu"))
    return {re.match(r"layers\.\d+|\w+", name)[0] for name in decoder.state_dict()}


def test_a_rank_holds_only_its_own_blocks(on_ranks):
    config = configure(FIVE_BLOCKS, INTERLEAVED, "parallel.pp_layers=[1,2,1,1]")
    assert on_ranks(2, held_names, config) == [
        {"embed_tokens", "layers.0", "layers.3"},
        {"layers.1", "layers.2", "layers.4", "norm", "lm_head"},
    ]


@given(st.lists(st.integers(1, 9), min_size=4, max_size=9), st.integers(1, 4))
def test_no_other_division_has_a_faster_slowest_stage(costs, count):
    def slowest(cuts):
        return max(sum(costs[start:end]) for start, end in itertools.pairwise([0, *cuts, len(costs)]))

    sizes = even_sizes(tuple(costs), count)
    assert len(sizes) == count and sum(sizes) == len(costs) and min(sizes) > 0
    best = min(map(slowest, itertools.combinations(range(1, len(costs)), count - 1)))
    assert slowest(list(itertools.accumulate(sizes))[:-1]) == best


def test_the_stage_with_a_large_head_gets_fewer_blocks():
    config = configure(PP2, "model.layers=8")
    small, large = (pipeline_stages(config, outline_decoder(config, size)) for size in (256, 4096))
    assert len(large[1]) < len(small[1]) == 4


@pytest.mark.parametrize(
    ("overrides", "remedy"),
    [
        ("parallel.pp=2 trainer.devices=3", "parallel.pp=1"),
        ("parallel.pp_interleave=2", "parallel.pp_interleave=1"),
        (f"{PP2} parallel.pp_layers=[1,1] model.layers=3", "parallel.pp_layers=null"),
        (f"{PP4} model.layers=4 data.global_batch=2 data.micro_batch=1", "data.global_batch=4"),
        (f"{INTERLEAVED} model.layers=4 data.global_batch=3 data.micro_batch=1", "data.global_batch=4"),
        (f"{CP4} model.heads=6 model.kv_heads=2 model.head_dim=8", "parallel.cp=2"),
        (f"{CP2} moe.capacity_factor=1.0", "moe.capacity_factor=null"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_one_that_would(overrides, remedy):
    settings = [*SMALL, "data.global_batch=12", "data.micro_batch=1", *overrides.split()]
    with pytest.raises(UserError, match=re.escape(remedy)):
        compose(settings)
    compose([*settings, remedy])
