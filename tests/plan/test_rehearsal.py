"""The rehearsal against real ranks over gloo."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from moe.commands import rehearse as command
from moe.commands.hydra_app import compose
from moe.data.stream import TokenStream
from moe.errors import UserError
from moe.experts.module import Experts
from moe.plan.plan import make_plan
from moe.plan.rehearsal import rehearsing
from moe.plan.rehearsal.rehearsing import rehearse, resolve_alone
from moe.plan.traffic import KINDS, Traffic
from moe.training.callbacks.stopper import Stopper
from moe.training.data import TokenData
from moe.training.strategy import build_trainer
from tests.support import SMALL, assert_close

VOCABULARY = 301


def configure(*overrides):
    plain = ["data.global_batch=8", "data.micro_batch=1", "parallel.keep_unsharded=none"]
    config = compose([*SMALL, *plain, *" ".join(overrides).split()])
    return resolve_alone(config, VOCABULARY)


class Wire(TorchDispatchMode):
    """Counts what reaches gloo, as the bytes that leave this rank."""

    def __init__(self):
        super().__init__()
        self.sent, self.calls = Counter(), Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "c10d":
            group = dist.ProcessGroup.unbox(next(each for each in args if isinstance(each, torch.ScriptObject)))
            name, others = function.name(), group.size() - 1
            if "allgather" in name:
                kind, sent = "all_gather", others * args[1].nbytes
            elif "reduce_scatter" in name:
                kind, sent = "reduce_scatter", others * args[0].nbytes
            elif "allreduce" in name:  # a reduce-scatter and an all-gather
                kind, sent = "all_reduce", 2 * others * args[0][0].nbytes / group.size()
            else:
                kept = args[1].split(args[4])[group.rank()] if args[4] else args[1].chunk(group.size())[0]
                kind, sent = "all_to_all", args[1].nbytes - kept.nbytes
            self.sent[kind] += sent
            self.calls[kind] += others > 0
        return function(*args, **kwargs or {})


def counted_on_the_wire(config):
    """Of one real step, from where the rehearsal starts counting."""
    config, wire = replace(config, trainer=replace(config.trainer, max_steps=1)), Wire()

    class Counted(rehearsing._Rehearsed):
        def on_train_batch_start(self, *_):
            wire.__enter__()

        def on_train_batch_end(self, *_):
            wire.__exit__(None, None, None)

    stream = TokenStream(rehearsing._random_corpus(config, VOCABULARY), config, dist.get_rank())
    module = Counted(config, VOCABULARY, 0, Traffic(1))
    build_trainer(config, [Stopper(None, lambda: False)]).fit(module, datamodule=TokenData(stream))
    return wire.sent, +wire.calls


@pytest.mark.parametrize(
    ("overrides", "tolerance"),
    [
        ("parallel=hsdp optim=muon trainer.precision=bf16", 0),
        ("parallel=ep parallel.ep=2 parallel.dispatcher=all_gather balance=global_aux model.recompute=true", 0),
        ("parallel=ep moe.capacity_factor=1.0 moe.pad_to_capacity=true parallel.keep_unsharded=all", 0),
        ("parallel=ep topk.k=2 data.seq_len=1024", 0.03),  # each rank draws its own routing
    ],
)
def test_it_reports_the_bytes_that_real_ranks_send(on_ranks, overrides, tolerance):
    config = configure("trainer.devices=4", overrides)
    traffic, (sent, calls) = rehearse(config, VOCABULARY, 1, 1).traffic, on_ranks(4, counted_on_the_wire, config)[0]
    assert traffic.calls == calls and calls["reduce_scatter"]
    for kind in KINDS:
        assert_close(traffic.sent(kind), sent[kind], tolerance * (kind == "all_to_all"))


@pytest.mark.parametrize(
    "overrides",
    [
        "parallel=hsdp optim=muon trainer.precision=bf16 model.tie_embeddings=true optim.freeze=[attention]",
        "parallel=ep parallel.ep=2 parallel.dispatcher=all_gather balance=global_aux model.recompute=true",
        "parallel=ep parallel.replicate=2 parallel.keep_unsharded=weights model.mtp_depth=1 model.recompute=mlp",
        "parallel.ep=4 parallel.keep_unsharded=all optim=muon moe.capacity_factor=1.0 moe.pad_to_capacity=true",
        "parallel.ep=2 parallel.dispatcher=all_gather parallel.chunks=2 parallel.keep_unsharded=all "
        "model.recompute=mlp",
        "lora.rank=2 trainer.precision=bf16",
        "parallel.pp=2 parallel.cp=2 model.tie_embeddings=true model.recompute=attention",
        "parallel.pp=2 parallel.pp_interleave=2 model.layers=4 model.vocab_size=4096 balance=global_aux",
    ],
)
def test_the_plan_gives_the_same_traffic(overrides):
    config = configure("trainer.devices=4 trainer.num_nodes=2 data.global_batch=16", overrides)
    vocabulary = config.model.vocab_size or VOCABULARY
    planned, rehearsed = make_plan(config, vocabulary).traffic, rehearse(config, vocabulary, 0, 1).traffic
    for kind in KINDS:
        if kind != "all_reduce" or config.layout.replicate > 1:  # or it has only the statistics
            expected = [rehearsed.within[kind], rehearsed.between[kind]]
            assert_close([planned.within[kind], planned.between[kind]], expected, 0.03)
        assert planned.calls[kind] == rehearsed.calls[kind] or kind in ("all_reduce", "send")  # of statistics too


def test_with_everything_kept_eight_micro_batches_gather_and_reduce_no_more_than_one():
    def traffic(keep, micro_batches):
        layout = f"parallel=ep parallel.ep=2 parallel.replicate=2 trainer.devices=8 parallel.keep_unsharded={keep}"
        config = configure(layout, f"balance=bias_seq_aux data.global_batch={8 * micro_batches}")
        counted = rehearse(config, VOCABULARY, 0, 1).traffic
        return [(counted.calls[kind], counted.sent(kind)) for kind in ("all_gather", "all_reduce", "reduce_scatter")]

    one, weights = traffic("all", 1), traffic("weights", 8)
    assert traffic("all", 8) == one and all(calls for calls, _ in one)
    assert weights[:2] == traffic("weights", 1)[:2] and weights[2][1] == 8 * one[2][1]


@pytest.mark.parametrize("dispatcher", ["all_to_all", "all_gather"])
def test_every_expert_of_the_rank_gets_its_share_of_all_ranks_tokens(monkeypatch, dispatcher):
    loads, forward = [], Experts.forward

    def counted(self, hidden, expert_ids, *others):
        loads.append(expert_ids.flatten().bincount(minlength=3)[:2])
        return forward(self, hidden, expert_ids, *others)

    monkeypatch.setattr(Experts, "forward", counted)
    layout = f"parallel=ep parallel.ep=8 parallel.dispatcher={dispatcher} trainer.devices=8 trainer.num_nodes=2"
    rehearse(configure(layout, "data.global_batch=16 data.seq_len=1024 topk.k=4"), VOCABULARY, 0, 1)
    assert_close(torch.stack(loads), torch.full((len(loads), 2), 8 * 1024 * 4 / 16), 0.15)


def test_traffic_leaves_a_node_only_in_a_group_that_does():
    layout = "parallel=ep parallel.replicate=2 trainer.devices=4 trainer.num_nodes=2"
    traffic = rehearse(configure(layout), VOCABULARY, 0, 1).traffic
    assert [kind for kind in KINDS if traffic.between[kind]] == ["all_reduce"]

    ring = Traffic(ranks_per_node=4)
    ring.add_ring("all_gather", range(8), 800)  # each of 8 links carries 700 bytes, and 2 of them join nodes
    ring.add_all_to_all(range(8), [1, 2, 2, 2, 5, 5, 5, 5])
    assert (ring.within["all_gather"], ring.between["all_gather"]) == (525, 175)
    assert (ring.within["all_to_all"], ring.between["all_to_all"]) == (6, 20)


@pytest.mark.parametrize(
    ("layout", "phrases"),
    [
        ("trainer.peak_tflops=1", ["sends nothing", "MFU         at most "]),
        ("trainer.devices=8 trainer.num_nodes=4 data.document_mask=true", ["for all 32", "reduce_scatter", "network"]),
        ("trainer.devices=4 parallel.pp=2", ["  send", "bubble"]),
    ],
)
def test_the_command_leaves_nothing_behind(tmp_path, monkeypatch, capsys, layout, phrases):
    monkeypatch.chdir(tmp_path)
    command.main([*SMALL, "data.global_batch=32", "data.path=absent.txt", *layout.split(), "--steps=1", "--warmup=0"])
    output = capsys.readouterr().out
    assert all(phrase in output for phrase in ("tokens/s per rank", "at the peak", "leaves out", *phrases))
    assert not list(tmp_path.iterdir()) and not dist.is_initialized()


@pytest.mark.parametrize("flag", ["--steps=0", "--warmup=-1"])
def test_a_count_that_is_too_low_is_a_mistake(flag):
    with pytest.raises(UserError, match=flag.replace("=", " ")):
        command.main([flag])


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["", "parallel=ep parallel.ep=4 trainer.devices=8 trainer.num_nodes=2"])
def test_it_runs_on_a_gpu(layout):
    config = configure("trainer.accelerator=cuda data.global_batch=64 model.hidden=128 model.expert_width=64", layout)
    rehearsal = rehearse(config, VOCABULARY, 1, 1)
    assert rehearsal.peak_bytes == torch.cuda.max_memory_allocated() and any(rehearsal.traffic.calls) == bool(layout)
