"""Quantile balancing, hash layers and replay under expert parallelism, against one process."""

import pytest

from moe.verify.tracing import trace_step
from tests.parallel.test_layouts import LAYOUTS, assert_same_step, check, configure, one_process

BOTH = "balance=quantile moe.hash_layers=1 topk.k=3 balance.aux_coeff=0.1"


@pytest.mark.parametrize(
    ("layout", "model"),
    [
        (LAYOUTS["ep2"], "balance=quantile topk.k=4"),
        (f"{LAYOUTS['ep2']} parallel.dispatcher=all_gather", "moe=deepseek_v4 moe.hash_layers=1 topk.k=3"),
        (f"{LAYOUTS['ep2']} model.recompute=true", BOTH),
        (LAYOUTS["fsdp2"], f"{BOTH} model.mtp_depth=1"),
    ],
)
def test_equals_one_process(on_ranks, layout, model):
    assert check(on_ranks, layout, model).bias_updates[-1].any()


def test_ranks_replay_another_models_routing_as_one_process_does(on_ranks):
    record, model = one_process("topk.k=4 moe.hash_layers=2"), "topk.k=4 data.micro_batch=1"
    expected = trace_step(configure(model), record)
    assert_same_step(on_ranks(2, trace_step, configure(model, LAYOUTS["ep2"]), record), expected)
    assert expected.rerouted > 0.5
