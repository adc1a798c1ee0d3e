import gc
import itertools
import json
import math
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import profile
from torch.utils.flop_counter import FlopCounterMode

from moe.commands import plan as command
from moe.commands.hydra_app import compose
from moe.commands.main import main
from moe.data.stream import Batch
from moe.errors import UserError
from moe.model.decoder import Decoder
from moe.parallel.dtensor import to_local
from moe.parallel.meshes import ALONE, build_meshes
from moe.plan import devices
from moe.plan.dispatch import rows_per_peer
from moe.plan.fitting import advice, fitted
from moe.plan.plan import GIB, make_plan
from moe.plan.rehearsal.clones import among_clones
from moe.plan.rehearsal.rehearsing import route_at_random
from moe.plan.traffic import Traffic
from moe.training.building import materialize, outline_decoder
from moe.training.optim.build import build_optimizer
from moe.training.step.build import build_runner
from moe.training.step.objective import Objective
from moe.training.step.pipeline import Pipeline
from moe.training.step.terms import terms_of
from tests.support import SMALL, assert_close, train

# glm45_2b's proportions: the state, the activations and the logits all count.
SCALED = (
    "recipe=glm45_2b trainer.accelerator=cpu trainer.precision=bf16 backend=grouped_mm model.vocab_size=1024 "
    "model.hidden=64 model.layers=4 model.expert_width=32 model.dense_width=192 model.heads=4 model.head_dim=32 "
    "moe.num_experts=32 topk.k=4 data.seq_len=64 data.global_batch=8 data.micro_batch=4"
)
LATENT = (
    "model.kv_rank=16 model.q_rank=32 model.value_dim=16 model.kv_heads=null model.qk_norm=none model.qkv_bias=false"
)


def configure(*overrides):
    plain = ["parallel.keep_unsharded=none", "parallel.dispatcher=all_to_all"]
    return compose([*plain, *" ".join(overrides).split(), "trainer.grad_precision=fp32", "trainer.cuda_graph=false"])


def plan_of(config):
    return make_plan(config, config.model.vocab_size)


def measure(config):
    """The allocator's peak over a step after the first, the bytes of the state, and the bytes dispatched."""
    model = outline_decoder(config, config.model.vocab_size)
    meshes = build_meshes(config.layout, "cpu") if config.layout.sharded else None
    precision = materialize(model, config, torch.device("cpu"), meshes)
    route_at_random(model, config, torch.device("cpu"))
    optimizer = build_optimizer(model, config.optim, precision)
    precision.zero_gradients()
    moments = [tensor for state in optimizer.state.values() for tensor in state.values() if tensor.ndim]
    held = sum(to_local(tensor).untyped_storage().nbytes() for tensor in (*model.parameters(), *moments))

    others = [*precision.copies.values(), *(each.grad for each in model.parameters() if each.grad is not None)]
    groups = meshes.groups if meshes else ALONE

    def forward(batch, *_, **options):
        return model(**batch.arguments, **options)

    terms = terms_of(config, model, groups)
    objective = Objective(terms, config.balance, forward, torch.Tensor.backward, "cpu", groups=groups)

    shape = (config.micro_batches * config.micro_batch, config.own_length)
    tokens = torch.randint(config.model.vocab_size, shape)
    batches = Batch(tokens, tokens).split(config.micro_batch)
    gc.collect()  # the profiler remembers an earlier measurement's tensors, and would subtract those freed in this one
    with profile(profile_memory=True) as profiler:
        cpu = torch.device("cpu")
        pipeline = groups.pipeline and Pipeline(config, model, groups.pipeline, cpu)
        runner = build_runner(config, model, cpu, meshes, pipeline)
        with precision.installed():
            totals = runner(objective, 1, batches)
        optimizer.step()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return (
        held + sum(each.nbytes for each in others) + max(itertools.accumulate(changes)),
        held,
        totals.bytes_sent.item(),
    )


@pytest.mark.parametrize(
    "overrides",
    [
        "",
        "data.micro_batch=8",
        "model.recompute=true",
        "model.recompute=attention model.vocab_size=64",
        "model.recompute=mlp model.vocab_size=64",
        "model.dense=true model.tie_embeddings=true",
        "model.mtp_depth=2 moe.shared_width=128",
        "lora.rank=4",
        "model.vocab_size=64",
        "trainer.precision=fp32",
        "backend=reference",
        "optim=muon data.seq_len=8 data.global_batch=4",
        "optim.freeze=[experts,embedding]",
        LATENT,
    ],
)
def test_memory_is_within_5_percent_of_the_measured_peak(overrides):
    config = configure(SCALED, overrides)
    memory, (peak, held, _) = plan_of(config).memory, measure(config)
    assert_close(memory.total, peak, 0.05)
    assert memory.parts["weights"] + memory.parts["optimizer state"] == held


@pytest.mark.parametrize(
    "overrides",
    [
        "parallel.ep=4",
        "parallel.ep=4 parallel.keep_unsharded=all",
        "parallel.keep_unsharded=weights parallel.dispatcher=all_gather parallel.max_load=2 model.mtp_depth=1",
        "parallel=fsdp parallel.keep_unsharded=all data.global_batch=32",
        "parallel.cp=4 data.seq_len=256 data.global_batch=16",
    ],
)
def test_a_ranks_memory_is_within_10_percent_of_the_measured_peak(overrides):
    config = configure(SCALED, "parallel=ep trainer.devices=8 data.global_batch=64", overrides)
    with among_clones(config.trainer, Traffic(8)):
        peak = measure(config)[0]
    assert_close(plan_of(config).memory.total, peak, 0.1)


@pytest.mark.parametrize(
    "overrides",
    ["parallel.pp=4 model.recompute=true", "parallel.pp=2 parallel.pp_interleave=2 parallel.keep_unsharded=all"],
)
def test_every_stages_memory_is_within_10_percent_of_the_measured_peak(overrides):
    config = configure(SCALED, "parallel=ep trainer.devices=8 data.global_batch=64 model.layers=8", overrides)
    for place in plan_of(config).places:
        with among_clones(config.trainer, Traffic(8), place.number * 8 // config.parallel.pp):
            assert_close(place.memory.total, measure(config)[0], 0.1)


@pytest.mark.parametrize(("interleave", "idle"), [(1, 3 / 11), (2, 3 / 19)])  # as in arXiv 2104.04473, for 8 on 4
def test_the_bubble_of_even_stages(interleave, idle):
    even = "model.dense_layers=0 model.layers=8 model.vocab_size=1 data.global_batch=8 data.micro_batch=1"
    config = configure(SCALED, even, f"trainer.devices=4 parallel.pp=4 parallel.pp_interleave={interleave}")
    assert_close(plan_of(config).bubble, idle, 0.01)


def test_a_search_lists_overrides_that_fit_and_the_best_first(capsys):
    given = [*SCALED.split(), "trainer.devices=4", "data.global_batch=16"]
    available = 0.7 * plan_of(compose(given)).memory.total
    command.main([*given, "--search", f"--device-memory={available / GIB}"])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:]]
    assert len(rows) > 1 and (seconds := [float(row[0]) for row in rows]) == sorted(seconds)
    for row in rows:
        assert plan_of(compose([*given, *row[5:]])).fits(available)
    command.main([*given, "--search", "--device-memory=1e-6"])
    assert "No layout fits" in capsys.readouterr().out


@pytest.mark.parametrize("given", ["parallel.ep=4 trainer.devices=2", "trainer.devices=3 data.micro_batch=3"])
def test_a_search_needs_no_layout_that_works(capsys, given):
    given = [*SMALL, "data.global_batch=4", *given.split()]
    with pytest.raises(UserError, match="does not divide"):
        compose(given)
    command.main([*given, "--search"])
    assert compose([*given, *capsys.readouterr().out.splitlines()[2].split()[5:]]).layout.sharded


@pytest.mark.parametrize("given", ["parallel.cp=2", "parallel.pp=4 parallel.pp_layers=[1,1,1,1] trainer.devices=2"])
def test_too_few_ranks_are_refused_with_a_layout_that_works(given):
    given = [*SMALL, "model.layers=4", *given.split()]
    with pytest.raises(UserError, match="Add ranks, or set") as refusal:
        compose(given)
    assert compose([*given, *str(refusal.value).partition("or set ")[2].partition(". ")[0].split()]).layout.cp == 1


def test_a_frozen_stage_is_refused_before_any_rank_starts(tmp_path, monkeypatch):
    monkeypatch.setattr("moe.training.launch.ranks.launch", None)
    frozen = "optim.freeze=[attention,norm,dense_mlp]", "parallel.pp=2", "parallel.pp_layers=[1,2]"
    with pytest.raises(SystemExit, match="blocks 0 to 0 are all frozen"):
        main(["train", *SMALL, *frozen, "trainer.devices=2", f"hydra.run.dir={tmp_path}"])


def test_a_search_leaves_out_a_pipeline_with_a_frozen_stage(capsys):
    adapted = "lora.rank=4 lora.roles=[experts] model.dense_layers=1 model.layers=4 trainer.devices=2"
    command.main([*SMALL, *adapted.split(), "--search"])
    listed = capsys.readouterr().out
    assert "parallel.pp=2 parallel.pp_interleave=1" in listed and "parallel.pp_interleave=2" not in listed


@pytest.mark.parametrize(
    "overrides",
    [
        "parallel.ep=2 parallel.dispatcher=all_gather parallel.cp=2",
        "parallel.ep=2 moe.num_experts=6 moe.capacity_factor=1.0 moe.pad_to_capacity=true optim=muon",
    ],
)
def test_sharded_state_and_static_traffic_are_exact(on_ranks, overrides):
    config = configure(SCALED, "parallel=ep trainer.devices=4 data.micro_batch=1 model.layers=2", overrides)
    plan, (_, held, sent) = plan_of(config), on_ranks(4, measure, config)[0]
    assert plan.memory.parts["weights"] + plan.memory.parts["optimizer state"] == held
    assert plan.dispatch_bytes == sent


@pytest.mark.parametrize(
    ("overrides", "visits"),
    [
        ("moe=glm45", 8 * (1 - math.comb(140, 8) / math.comb(160, 8))),
        ("moe=mixtral", 2),
        ("moe=deepseek_v3 topk.keep_groups=2 topk.k=33", 2),  # more experts than one group has
    ],
)
def test_a_token_is_counted_once_for_each_rank_that_it_visits(overrides, visits):
    config = configure(overrides, "parallel=ep trainer.devices=8 data.global_batch=8 data.seq_len=100")
    assert_close(8 * rows_per_peer(config), 100 * visits, 0.01)


def test_flops_equal_pytorchs_count():
    config = configure(SCALED, "backend=reference model.layers=2 moe.num_experts=8")
    model, tokens = Decoder(config, 1024), torch.randint(1024, (1, 64))
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(tokens).logits.sum().backward()
    masked = 2 * 6 * 4 * 32 * 64  # the half of attention that this kernel computes and a causal one skips
    assert_close(plan_of(config).flops_per_token, counter.get_total_flops() / 64 - masked, 0.01)


@pytest.mark.parametrize(("gib", "verdict"), [("140", "Fits"), ("51", "May not fit"), ("24", "Does not fit")])
def test_the_command_judges_a_given_device(capsys, gib, verdict):
    command.main(["recipe=glm45_2b", "--device-memory", gib, "trainer.accelerator=cuda", "backend=grouped_mm"])
    output = capsys.readouterr().out
    assert "2,260,101,120 total" in output and f"\n{verdict}: " in output and f"of {gib}.0 GiB" in output


def test_the_command_plans_for_gpus_that_are_not_here(capsys, monkeypatch):
    monkeypatch.setattr("moe.plan.plan.present_accelerator", lambda: "cpu")
    command.main(["recipe=glm45_355b", "model.mtp_depth=0"])
    output = capsys.readouterr().out
    assert "352,797,814,784 total" in output and "bf16, backend=triton" in output and "of 80.0 GiB" in output


def test_the_command_counts_tokens_and_days(capsys):
    command.main(["recipe=olmoe_1b_7b", "trainer.accelerator=cuda", "trainer.peak_tflops=500", "--mfu=0.4"])
    output, tokens = capsys.readouterr().out, 100_000 * 1024 * 4096
    weights, attention = 1_281_951_744 - 2048 * 50304, 16 * 2048 * 4096  # that a token uses, without the embedding
    days = 6 * (weights + attention) * tokens / 200e12 / 86400
    assert f"{tokens:,} in 100,000 steps" in output and "accumulates 32 micro-batch(es) of 16,384" in output
    assert f"{days:.0f} GPU-days, {days / 8:.1f} days on 8, if it reaches 40% of 500 TFLOP/s" in output


@pytest.mark.parametrize("overrides", ["optim=muon optim.freeze=[head]", "trainer.checkpoint=weights"])
def test_a_checkpoint_has_the_planned_size(tmp_path, overrides):
    overrides = [*overrides.split(), "model.hidden=256", "model.expert_width=128", "trainer.max_steps=1"]
    train(tmp_path, *overrides)
    written = sum(file.stat().st_size for file in (tmp_path / "checkpoints").rglob("*.distcp"))
    on_disk, staged = make_plan(compose([*SMALL, *overrides]), 256).checkpoint
    assert_close([on_disk, staged], [written, written], 0.02)


@pytest.mark.parametrize("flag", ["--device-memory=0", "--mfu=30", "--mfu=nan"])
def test_a_flag_out_of_range_is_a_mistake(flag):
    with pytest.raises(UserError, match=flag.replace("=", " ")):
        command.main([flag])


def test_the_advice_is_what_would_help_and_is_not_set():
    plan = plan_of(configure(SCALED, "trainer.devices=2 data.micro_batch=1 model.recompute=attention"))
    overrides = [line.split()[0] for line in advice(plan).splitlines() if line.startswith("  ")]
    assert "model.recompute=true" in overrides and not {"data.micro_batch=1", "model.recompute=attention"} & {
        *overrides
    }
    assert "=" not in advice(plan_of(configure(SCALED, "data.micro_batch=1 model.recompute=true")))


def test_auto_keeps_as_much_unsharded_as_fits(monkeypatch):
    layout = f"{SCALED} trainer.devices=4 data.micro_batch=1 parallel.keep_unsharded="
    for keep in ("none", "weights", "all"):
        needed = plan_of(configure(layout + keep)).memory.total
        monkeypatch.setattr(devices, "host_memory", lambda needed=needed: 4 * needed / 0.89)
        assert fitted(configure(layout + "auto")).parallel.keep_unsharded == keep


@pytest.mark.parametrize(
    ("overrides", "dispatcher", "max_load"),
    [
        ("", "all_gather", 2),  # a token visits 5.3 of the 8 ranks
        ("parallel.ep=2", "all_gather", None),  # its buffers hold two shares anyway
        ("topk.k=2", "all_to_all", None),
        ("topk.k=2 parallel.max_load=3", "all_gather", 3),
        ("trainer.devices=4 trainer.num_nodes=2", "all_to_all", None),
        ("trainer.accelerator=cpu", "all_to_all", None),
    ],
)
def test_auto_takes_all_gather_where_it_pays(overrides, dispatcher, max_load):
    layout = "parallel=ep trainer.devices=8 trainer.accelerator=cuda moe.num_experts=128 topk.k=8"
    parallel = plan_of(
        configure(SCALED, layout, "data.micro_batch=1 parallel.dispatcher=auto", overrides)
    ).config.parallel
    assert (parallel.dispatcher, parallel.max_load) == (dispatcher, max_load)


def test_a_run_that_is_told_not_to_check_trains_and_stores_what_auto_became(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "host_memory", lambda: 1000)
    overrides = "trainer.max_steps=1", "parallel.keep_unsharded=auto"
    with pytest.raises(SystemExit, match=r"trainer\.check_memory=false"):
        train(tmp_path, *overrides)
    train(tmp_path, *overrides, "trainer.check_memory=false")
    run = json.loads((tmp_path / "run.json").read_text())
    assert (run["asked"]["parallel.keep_unsharded"], run["config"]["parallel"]["keep_unsharded"]) == ("auto", "none")


def test_only_a_run_that_plainly_cannot_fit_is_refused(monkeypatch):
    config = configure(SCALED, "trainer.devices=2")
    needed = plan_of(config).memory.total
    monkeypatch.setattr(devices, "host_memory", lambda: 2 * 0.9 * needed)
    fitted(config)
    monkeypatch.setattr(devices, "host_memory", lambda: needed)  # for both ranks
    with pytest.raises(UserError, match=r"(?s)cannot fit.*optimizer state.*data\.micro_batch"):
        fitted(config)


@pytest.mark.parametrize(("ranks", "share"), [(2, 80), (4, 40)])
def test_ranks_that_share_a_gpu_share_its_memory(monkeypatch, ranks, share):
    config = configure(f"trainer.accelerator=cuda trainer.devices={ranks}")
    monkeypatch.setattr(devices, "node_devices", lambda config: [torch.device("cuda", at % 2) for at in range(ranks)])
    monkeypatch.setattr(devices, "own_device", lambda config: torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(total_memory=80 * GIB))
    assert devices.rank_memory(config) == share * GIB


@pytest.mark.parametrize(
    ("groups", "limits"),
    [
        ("0::/job/step", {"job/memory.max": "1000\n", "job/step/memory.max": "max\n"}),
        ("0::/", {"memory.max": "1000\n"}),
        ("5:cpu:/other\n4:memory:/job\n0::/", {"memory/job/memory.limit_in_bytes": "1000\n"}),
        ("4:memory:/docker/unmounted", {"memory/memory.limit_in_bytes": "1000\n"}),
    ],
)
def test_a_control_group_limits_the_ram(tmp_path, groups, limits):
    assert devices.host_memory(tmp_path) > GIB
    files = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert devices.host_memory(tmp_path) == 1000
