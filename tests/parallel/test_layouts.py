"""Every layout against one process with the reference backend: the losses and every raw gradient."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from moe.commands.hydra_app import compose
from moe.errors import UserError
from moe.experts.module import Experts
from moe.model.initialization import initialize
from moe.parallel.dtensor import to_local
from moe.training import building, module
from moe.training.resolve import resolve
from moe.training.step.runners import CudaGraphStep
from moe.verify.tracing import trace_step
from moe.verify.verification import judge, reference_config
from tests.support import SMALL, assert_close

LAYOUTS = {
    "fsdp2": "parallel=fsdp trainer.devices=2",
    "hsdp2x2": "parallel=hsdp trainer.devices=4",
    "ep2": "parallel=ep trainer.devices=2",
    "ep4": "parallel=ep trainer.devices=4",
    "ep2xfsdp2": "parallel=ep parallel.ep=2 trainer.devices=4",
    "ep2xreplicate2": "parallel=ep parallel.replicate=2 trainer.devices=4",
}
VARIANTS = [
    *(LAYOUTS[name] for name in ("fsdp2", "hsdp2x2")),
    *(
        f"{layout} parallel.dispatcher={dispatcher}"
        for name, layout in LAYOUTS.items()
        if name.startswith("ep")
        for dispatcher in ("all_to_all", "all_gather")
    ),
]
# Strong enough that a wrong factor on any term would show in the gate's gradient.
BALANCES = {
    "sequence": "balance=bias_seq_aux balance.aux_coeff=0.1 balance.z_coeff=0.01 topk.k=4",
    "global": "balance=global_aux balance.aux_coeff=0.1 balance.bias_rate=0.001 topk.k=4",
}


def configure(*overrides):
    return resolve(compose([*SMALL, "data.global_batch=8", *" ".join(overrides).split()]))


def crowding_the_first_experts(model, seed, std):
    initialize(model, seed, std)
    for layer in model.moe_layers():
        layer.router.selection_bias[:2] = 10


def traced(config, init=initialize):
    with mock.patch.object(building, "initialize", init):
        return trace_step(config)


@functools.cache
def one_process(*overrides, init=initialize):
    """With the whole batch at once, and its own routing."""
    return traced(reference_config(configure(*overrides)), init)


def assert_same_step(traces, expected):
    for trace in traces:
        assert_close(trace.gradients, expected.gradients)
        assert_close({name: trace.metrics[name] for name in expected.metrics}, expected.metrics)
        assert torch.equal(trace.bias_updates, expected.bias_updates)


def check(on_ranks, layout, model, init=initialize):
    config = configure(model, layout, "data.micro_batch=1")
    traces = on_ranks(config.trainer.devices, traced, config, init)
    assert_same_step(traces, one_process(model, init=init))
    return traces[0]


@pytest.mark.parametrize("balance", BALANCES)
@pytest.mark.parametrize("layout", VARIANTS)
def test_equals_one_process(on_ranks, layout, balance):
    assert check(on_ranks, layout, BALANCES[balance]).bias_updates.any()


@pytest.mark.parametrize(
    ("layout", "model"),
    [
        (f"{LAYOUTS['ep2xfsdp2']} model.recompute=true", BALANCES["global"]),
        (f"{LAYOUTS['hsdp2x2']} model.recompute=true parallel.prefetch=false", BALANCES["sequence"]),
        (f"{LAYOUTS['ep2xfsdp2']} model.recompute=mlp", BALANCES["global"]),
        (f"{LAYOUTS['ep2']} model.recompute=attention", BALANCES["sequence"]),
        (f"{LAYOUTS['ep2']} backend=reference", "moe=gpt_oss topk.k=2"),
        (LAYOUTS["ep2xfsdp2"], "optim.freeze=[experts,embedding,norm]"),
        (LAYOUTS["ep2"], "optim.freeze=[embedding,attention,norm,dense_mlp,router,shared_experts,head]"),
        (LAYOUTS["ep4"], "moe=deepseek_v3 topk.groups=4 topk.keep_groups=2 topk.k=3"),
        # Fewer experts than ranks. Without the z-loss, the gradient of the gate's bias is one sum that nearly cancels.
        (LAYOUTS["ep2xfsdp2"], "moe=gpt_oss moe.num_experts=2 topk.k=2 balance.z_coeff=0.001"),
        (LAYOUTS["ep2xfsdp2"], "moe.num_experts=6 topk.k=2 model.hidden=33 model.head_dim=8"),  # uneven shards
        ("trainer.devices=4", "moe.num_experts=3 topk.k=2 model.hidden=34 model.head_dim=8"),
    ],
)
def test_other_settings_equal_one_process(on_ranks, layout, model):
    check(on_ranks, layout, model)


@pytest.mark.parametrize(
    "overrides",
    [
        "moe.drop_by=position",
        "moe.pad_to_capacity=true",
        "moe.pad_to_capacity=true topk.k=1 router.renormalize=false",  # fewer rows for a rank than there are tokens
        "moe.pad_to_capacity=true parallel.dispatcher=all_gather",
    ],
)
def test_a_capacity_limit_drops_the_same_slots_on_every_layout(on_ranks, overrides):
    model = f"topk.k=4 moe.capacity_factor=0.9 data.micro_batch=1 {overrides}"
    expected = one_process(model, "moe.pad_to_capacity=false")
    assert_same_step(on_ranks(4, traced, configure(model, LAYOUTS["ep2xfsdp2"])), expected)
    assert_close(expected.metrics["moe/dropped_share"], torch.stack(list(expected.drops.values())).float().mean())
    assert expected.metrics["moe/dropped_share"] > 0


@pytest.mark.parametrize("backend", ["grouped_mm", "reference"])
@pytest.mark.parametrize("dispatcher", ["all_to_all", "all_gather"])
def test_ranks_that_receive_no_token(on_ranks, dispatcher, backend):
    layout = f"{LAYOUTS['ep4']} parallel.dispatcher={dispatcher} backend={backend}"
    trace = check(on_ranks, layout, "balance=seq_aux topk.k=2", crowding_the_first_experts)
    gradient = trace.gradients["layers.1.mlp.experts.down_proj"]
    assert gradient[:2].any() and not gradient[2:].any()


WEIGHTS, ALL = "parallel.keep_unsharded=weights", "parallel.keep_unsharded=all"
BOUNDED = "parallel.dispatcher=all_gather parallel.max_load=1.5"


@pytest.mark.parametrize(
    ("layout", "model"),
    [
        *((f"{layout} {keep}", BALANCES["global"]) for layout in LAYOUTS.values() for keep in (WEIGHTS, ALL)),
        (f"parallel=hsdp trainer.devices=2 {WEIGHTS}", BALANCES["sequence"]),  # two whole copies
        (f"{LAYOUTS['ep2xfsdp2']} {ALL} model.recompute=true parallel.prefetch=false", BALANCES["sequence"]),
        (f"{LAYOUTS['ep2xfsdp2']} {ALL}", "optim.freeze=[experts,embedding,norm]"),
        (f"{LAYOUTS['ep2xfsdp2']} {ALL}", "moe=gpt_oss moe.num_experts=2 topk.k=2 balance.z_coeff=0.001"),
        (f"{LAYOUTS['ep2']} {ALL}", "model.tie_embeddings=true model.mtp_depth=1"),
        (f"{LAYOUTS['ep2xfsdp2']} {ALL}", "moe.num_experts=6 topk.k=2 model.hidden=33 model.head_dim=8"),
        (f"trainer.devices=4 {ALL}", "moe.num_experts=3 topk.k=2 model.hidden=34 model.head_dim=8"),
    ],
)
def test_keeping_weights_unsharded_equals_one_process(on_ranks, layout, model):
    check(on_ranks, layout, model)


@pytest.mark.parametrize("dispatcher", ["parallel.dispatcher=all_to_all", "parallel.dispatcher=all_gather", BOUNDED])
@pytest.mark.parametrize(("others", "init"), [("", initialize), ("model.recompute=true", crowding_the_first_experts)])
def test_tokens_that_travel_in_chunks_equal_one_process(on_ranks, dispatcher, others, init):
    check(on_ranks, f"{LAYOUTS['ep4']} parallel.chunks=3 {dispatcher} {others}", "balance=seq_aux topk.k=2", init)


def keeps_its_graph(free_by_rank):
    free = free_by_rank[dist.get_rank()]
    with mock.patch.multiple(
        torch.cuda, Stream=mock.DEFAULT, mem_get_info=lambda _: (free, 9), memory_reserved=lambda _: 4
    ):
        step, recording = CudaGraphStep(torch.device("cpu")), mock.Mock()
        step._recordings[None] = recording
        step.make_room()
    return recording.graph is not None


@pytest.mark.parametrize(("free_by_rank", "kept"), [((5, 5), True), ((5, 3), False)])
def test_ranks_give_up_their_graphs_together(on_ranks, free_by_rank, kept):
    assert on_ranks(2, keeps_its_graph, free_by_rank) == [kept, kept]


def buffers_and_traces(config, init):
    """The bound that each call of the experts was given, and the slots that it was."""
    calls, forward = [], Experts.forward

    def noted(self, hidden, expert_ids, weights, hints):
        calls.append((hints.max_slots, int((expert_ids < 4).sum())))
        return forward(self, hidden, expert_ids, weights, hints)

    with mock.patch.object(Experts, "forward", noted):
        return calls, traced(config, init)


@pytest.mark.parametrize("keep", ["", f"{ALL} model.recompute=true"])
@pytest.mark.parametrize(("init", "max_load"), [(initialize, 3), (crowding_the_first_experts, 1.5)])
def test_bounded_buffers_drop_no_token(on_ranks, init, max_load, keep):
    model = "balance=seq_aux topk.k=2"
    config = configure(model, LAYOUTS["ep4"], BOUNDED, f"parallel.max_load={max_load} data.micro_batch=1", keep)
    calls, traces = zip(*on_ranks(4, buffers_and_traces, config, init), strict=True)
    assert_same_step(traces, one_process(model, init=init))
    bound, every_slot = max_load * 16 * 2, 4 * 16 * 2
    assert all(slots <= rows for own in calls for rows, slots in own)
    if init is initialize:
        assert {rows for own in calls for rows, _ in own} == {bound}
    else:  # the first rank gets every token, and so all four run the step again
        assert [(own[0][0], own[-1][0]) for own in calls] == [(bound, every_slot), *[(bound, 0)] * 3]


@pytest.mark.parametrize(
    "layout",
    [
        LAYOUTS["hsdp2x2"],
        f"{LAYOUTS['ep2xfsdp2']} model.recompute=true",
        f"{LAYOUTS['ep2xfsdp2']} {ALL}",
        f"{LAYOUTS['ep2xreplicate2']} {WEIGHTS} {BOUNDED}",
    ],
)
def test_mixed_precision(on_ranks, layout):
    config = configure(layout, "trainer.precision=bf16 model.hidden=128 data.micro_batch=1 topk.k=4")
    trace = on_ranks(4, traced, config)[0]
    findings = judge(config, trace)
    assert [finding for finding in findings if not finding.passed] == []


def test_a_step_that_diverges_on_one_rank_changes_no_shard(on_ranks):
    assert on_ranks(2, unchanged_by_divergence, configure(LAYOUTS["ep2"])) == [True, True]


def unchanged_by_divergence(config):
    seen, real = [], module.LanguageModel.forward

    def poisoned(self, batch, *options):
        seen.append((self, [to_local(tensor).clone() for tensor in self.state_dict().values()]))
        output = real(self, batch, *options)
        (losses,) = output.losses
        return output._replace(losses=(losses._replace(total=losses.total * (torch.nan if dist.get_rank() else 1)),))

    with mock.patch.object(module.LanguageModel, "forward", poisoned), pytest.raises(UserError, match="at step 1"):
        trace_step(config)
    ((model, before),) = seen
    return all(map(torch.equal, map(to_local, model.state_dict().values()), before))


def held_bytes(config):
    """Of parameters and optimizer state, after a step."""
    modules, real = [], module.LanguageModel.configure_model

    def remembered(self):
        assert all(parameter.is_meta for parameter in self.parameters())
        real(self)
        modules.append(self)

    with mock.patch.object(module.LanguageModel, "configure_model", remembered):
        trace_step(config)
    parameters, (optimizer,) = list(modules[0].parameters()), modules[0].trainer.optimizers
    moments = [tensor for state in optimizer.state.values() for tensor in state.values()]
    return sum(to_local(tensor).untyped_storage().nbytes() for tensor in (*parameters, *moments))


@pytest.mark.parametrize("name", LAYOUTS)
def test_memory_falls_with_the_ranks(on_ranks, name):
    config = configure(LAYOUTS[name])
    whole = held_bytes(configure())
    for held in on_ranks(config.trainer.devices, held_bytes, config):
        assert_close(held, whole / config.layout.shard, 0.01)


def traffic(config):
    """What the collective was really given for other ranks, forward and backward, in rows as wide as the model."""
    sent, real = [], dist.all_to_all_single

    def counted(output, rows, received=None, splits=None, **options):
        if splits is not None and rows.shape[1] == config.model.hidden:
            sent.append((sum(splits) - splits[dist.get_rank()]) * rows.shape[1] * rows.element_size())
        return real(output, rows, received, splits, **options)

    with mock.patch.object(dist, "all_to_all_single", counted):
        return trace_step(config), sum(sent)


def test_a_token_crosses_to_a_rank_once(on_ranks):
    config = configure(LAYOUTS["ep2"], "moe.num_experts=160")
    (trace, first), (_, second) = on_ranks(2, traffic, config)
    logged, row = trace.metrics["perf/dispatch_bytes"], config.model.hidden * 4
    assert first + second == 4 * logged  # there and back, and again in backward

    home = torch.arange(8)[:, None, None, None] // 4  # the choices are in the order of the ranks
    remote = torch.stack(list(trace.choices.values())) // 80 != home
    assert logged == remote.any(-1).sum() * row
    assert logged < remote.sum() * row / 3
