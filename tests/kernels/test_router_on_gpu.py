"""The compiled router, at real sizes. Most tests share two settings, so that few kernels compile."""

import functools

import pytest
import torch

from tests.kernels import router_checks as checks
from tests.kernels.router_checks import assert_identical, assert_right, solve

pytestmark = pytest.mark.gpu

GROUPED = {"k": 8, "groups": 8, "keep_groups": 4}
glm45 = functools.partial(checks.make_case, "cuda", experts=160, topk={"k": 8}, score="sigmoid", scale=2.5)
deepseek = functools.partial(glm45, experts=256, topk=GROUPED)
padded_groups = functools.partial(glm45, topk=GROUPED, score="topk_softmax")


@pytest.mark.parametrize(
    "make",
    [
        glm45,
        deepseek,
        padded_groups,
        functools.partial(glm45, experts=64, score="softmax", renormalize=False, bias=0.001),
        functools.partial(glm45, experts=384, topk={"k": 6}, score="sqrtsoftplus"),
    ],
    ids=["glm45", "deepseek", "padded_groups", "softmax", "sqrtsoftplus"],
)
def test_equals_pytorch_and_fp64(make):
    case = make((3, 10923))
    assert_right(case, solve(case))


def test_each_gradient():
    checks.check_each_gradient(glm45((2, 1000)))


@pytest.mark.parametrize("make", [glm45, padded_groups], ids=["glm45", "padded_groups"])
@pytest.mark.parametrize("check", [checks.check_exact_ties, checks.check_extreme_logits, checks.check_nan])
def test_awkward_logits(make, check):
    check(make((2, 1000)))


def test_new_token_counts_compile_nothing(monkeypatch):
    solve(glm45((2, 100)))
    compiled = []
    monkeypatch.setattr("triton.knobs.runtime.jit_post_compile_hook", lambda **info: compiled.append(info["repr"]))
    for sequences in ((0, 5), (2, 0), (1, 1), (1, 16), (3, 17), (16, 256), (1, 4097)):
        case = glm45(sequences)
        assert_right(case, solve(case))
    assert compiled == []


def test_repeats_bit_for_bit():
    case = deepseek((2, 16384))
    first = solve(case)
    for _ in range(20):
        assert_identical(solve(case), first)


def test_a_cuda_graph_follows_new_logits():
    case, other = glm45((2, 1000)), glm45((2, 1000))
    other.router, other.upstream = case.router, case.upstream
    expected = solve(other)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = solve(case)
    case.logits.copy_(other.logits)
    case.mask.copy_(other.mask)
    graph.replay()
    assert_identical(result, expected)


@pytest.mark.parametrize("score", ["sigmoid", "topk_softmax"])
def test_the_histogram_of_thresholds(score):
    checks.check_thresholds(glm45((3, 10923), score=score))


@pytest.mark.parametrize("backend", [None, "inductor"])
def test_recomputation_keeps_the_fused_routers_choices(backend):
    checks.check_fused_recomputation("cuda", backend)


def test_megatron():
    checks.check_megatron("cuda", 4097, 160, 8, False, None, None, 2.5, "sigmoid")


@pytest.mark.parametrize("check", [checks.check_operators, checks.check_dense_operators])
def test_opcheck(check):
    check(glm45((2, 50)))


def test_compiles_with_the_gate_as_one_graph():
    checks.check_compilation([glm45((2, length)) for length in (100, 130, 257)], "aot_eager")
