"""What a CUDA graph needs of a sharded step, and which sharded runs get one."""

import contextlib
import functools
from dataclasses import replace
from unittest import mock

import pytest
import torch

from moe.commands.hydra_app import compose
from moe.experts.activations import Activation
from moe.experts.backend import Workload
from moe.plan.plan import make_plan
from moe.plan.rehearsal.rehearsing import _Rehearsed, rehearse, resolve_alone
from moe.training.resolve import _resolve_graph
from moe.training.step.runners import CudaGraphStep, EagerStep
from tests.parallel.test_dispatch import HostSyncs
from tests.support import SMALL, assert_close

SHARDED = "trainer.devices=8 data.global_batch=24 data.micro_batch=1 model.hidden=64 model.expert_width=32"
EP = "parallel.ep=4 parallel.dispatcher=all_gather parallel.max_load=3"


def configure(*overrides):
    return compose([*SMALL, *" ".join([SHARDED, *overrides]).split()])


@pytest.mark.parametrize(
    ("overrides", "graph"),
    [
        ("", True),
        ("parallel.collectives=gloo", True),
        ("parallel.keep_unsharded=weights", False),
        ("parallel.pp=2", False),
        (EP, False),
        (f"{EP} trainer.cuda_graph=true", True),
        (f"{EP} trainer.cuda_graph=true parallel.collectives=gloo", False),
        ("parallel.ep=4 parallel.dispatcher=all_to_all trainer.cuda_graph=true", False),
        ("balance=global_aux", False),
    ],
)
def test_which_runs_get_a_graph(overrides, graph):
    config = make_plan(configure("trainer.accelerator=cuda", overrides), 256).config
    workload = Workload(torch.device("cuda"), torch.bfloat16, Activation("swiglu"), 64, 32)
    assert _resolve_graph(config, workload) is graph


def test_every_micro_batch_has_the_same_tensors_and_no_host_sync():
    addresses, syncs, forward = set(), HostSyncs(), _Rehearsed.forward

    def noted(self, *arguments, **options):
        sums = [each for layer in self.decoder.moe_layers() for each in layer.experts.gradient_sums]
        addresses.add(tuple(each.data_ptr() for each in (*self.decoder.parameters(), *sums)))
        return forward(self, *arguments, **options)

    def watched(self, work, batch):
        with syncs:
            return work(batch)

    config = resolve_alone(configure(EP, "trainer.precision=bf16 parallel.chunks=2 balance=global_aux"), 256)
    with mock.patch.object(_Rehearsed, "forward", noted), mock.patch.object(EagerStep, "run", watched):
        rehearse(config, 256, 1, 1)
    assert len(addresses) == 1 and syncs.count == 0


@contextlib.contextmanager
def forbidding_syncs():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["", EP, f"{EP} parallel.chunks=2 model.recompute=true"])
def test_on_a_gpu_no_micro_batch_waits_and_the_graph_changes_nothing(monkeypatch, layout):
    config = resolve_alone(configure("trainer.accelerator=cuda trainer.cuda_graph=true", layout), 256)
    losses, ended = {}, _Rehearsed.on_train_batch_end

    def noted(self, *_):
        ended(self)
        losses.setdefault(isinstance(getattr(self.runner, "_fast", self.runner)._passes, CudaGraphStep), []).append(
            self.trainer.callback_metrics["train/loss"].item()
        )

    monkeypatch.setattr(_Rehearsed, "on_train_batch_end", noted)
    run = functools.partial(rehearse, vocab_size=256, warmup=2, steps=1)
    run(config)  # which also compiles the kernels
    monkeypatch.setattr(EagerStep, "run", forbidding_syncs()(lambda self, work, batch: work(batch)))
    run(replace(config, trainer=replace(config.trainer, cuda_graph=False)))
    assert_close(losses[True], losses[False], 1e-3)
