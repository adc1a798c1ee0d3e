"""Frozen experts with LoRA's factors, against every expert on every token with merged matrices in fp64."""

import functools
from unittest import mock

import pytest
import torch

from moe.kernels.experts import adapted_operators
from moe.kernels.experts.buffers import TILE_ROWS, Factors, Inputs
from moe.registry import BACKENDS
from tests.experts.cases import make_problem, oracle, solve
from tests.kernels.checks import BIASES, TOLERANCES, ids_with_counts
from tests.support import assert_close

TRITON = BACKENDS["triton"]
SMALL = {"tokens": 9, "hidden": 16, "width": 16, "experts": 2, "k": 2, "rank": 4}


def solve_with(tilings, problem):
    from moe.kernels.experts import adapted_passes, tiling

    with mock.patch.object(adapted_passes, "choose_tilings", return_value=getattr(tiling, tilings)):
        return solve(TRITON, problem)


def _check(settings, tilings="FLOAT32"):
    problem = make_problem(**SMALL | settings).to("cpu", torch.float32 if tilings == "FLOAT32" else torch.float16)
    assert_close(solve_with(tilings, problem), oracle(problem), TOLERANCES[problem.upstream.dtype])


@pytest.mark.parametrize(
    "settings",
    [
        {"rank": 1, "hidden": 19, "width": 3},
        {"rank": 70, "biases": BIASES, "activation": "gpt_oss_swiglu", "interleaved": True, "transposed": True},
        {"sentinels": 0.5},
        {"sentinels": 1.0},
        {"tokens": 0},
    ],
    ids=str,
)
def test_ranks_layouts_and_sentinels(interpreted, settings):
    interpreted(_check, settings)


def test_hoppers_tiles_on_experts_of_no_tile_one_and_several(interpreted):
    ids = ids_with_counts([0, 1, TILE_ROWS + 1, 4])
    interpreted(_check, {"ids": ids, "experts": 3, "hidden": 272, "width": 144, "rank": 24}, "HOPPER")


def _check_operators(device):
    problem = make_problem(**SMALL, sentinels=0.3, device=device)
    tensors = {name: each.requires_grad_(name not in ("gate_up", "down")) for name, each in problem.tensors.items()}
    factors = [tensors.pop(name) for name in Factors._fields]
    arguments = *Inputs(**tensors), *factors, problem.ids, "swiglu", None, False, None
    torch.library.opcheck(adapted_operators.forward, arguments)


def test_the_operators_can_be_traced(interpreted):
    interpreted(_check_operators, "cpu")


def large_problem(dtype=torch.bfloat16, **settings):
    """Its widths end in partial tiles. Two experts are idle, and a fifth of the slots are sentinels."""
    ids = (torch.rand(6001, 10).argsort(-1)[:, :4] + 2).masked_fill(torch.rand(6001, 4) < 0.2, 12).cuda()
    return make_problem(ids=ids, experts=12, hidden=528, width=400, device="cuda", **settings).to("cuda", dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("rank", [1, 8, 16, 24, 64, 128])
def test_ranks_on_a_gpu(rank, dtype):
    problem = large_problem(dtype, rank=rank, biases=BIASES)
    assert_close(solve(TRITON, problem), oracle(problem), TOLERANCES[dtype])


@pytest.mark.gpu
def test_the_tiles_of_other_gpus():
    problem = large_problem(rank=64)
    assert_close(solve_with("PORTABLE", problem), oracle(problem), TOLERANCES[torch.bfloat16])


@pytest.mark.gpu
def test_a_cuda_graph_repeats_it_bit_for_bit():
    run = functools.partial(solve, TRITON, large_problem(rank=16))
    expected, graph = run(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run()
    for _ in range(10):
        graph.replay()
        assert all(torch.equal(result[name], expected[name]) for name in expected)


@pytest.mark.gpu
def test_the_operators_can_be_traced_on_a_gpu():
    _check_operators("cuda")
