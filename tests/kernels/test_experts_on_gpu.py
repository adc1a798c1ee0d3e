"""The compiled kernels, at sizes where every program takes several tiles."""

import pytest
import torch

from moe.registry import BACKENDS
from tests.experts.cases import apply_backend, make_problem, solve
from tests.kernels.checks import BIASES, assert_matches_reference, check_operators, solve_with
from tests.support import assert_close

pytestmark = pytest.mark.gpu

TRITON = BACKENDS["triton"]


def skewed_problem(dtype=torch.bfloat16, tokens=6001, hidden=528, width=400, **settings):
    """Its widths end in partial tiles. Some experts are idle, one takes every token, and a fifth are sentinels."""
    logits = torch.randn(tokens, 20, device="cuda") + torch.linspace(-9, 0, 20, device="cuda")
    logits[:, 7] = 9
    ids = logits.topk(4).indices.masked_fill(torch.rand(tokens, 4, device="cuda") < 0.2, 20)
    return make_problem(ids=ids, experts=20, hidden=hidden, width=width, device="cuda", **settings).to("cuda", dtype)


@pytest.mark.parametrize("width", [400, 336])
@pytest.mark.parametrize(
    ("activation", "interleaved", "transposed"),
    [
        ("swiglu", False, False),
        ("clamped_swiglu", False, False),
        ("geglu", False, True),
        ("reglu", True, False),
        ("gpt_oss_swiglu", True, True),
    ],
)
def test_activations_and_layouts(width, activation, interleaved, transposed):
    layout = {"activation": activation, "interleaved": interleaved, "transposed": transposed}
    problem = skewed_problem(width=width, biases=BIASES, **layout)
    assert_matches_reference(solve(TRITON, problem), problem)


def many_experts(**settings):
    """Enough that they share a weight gradient's programs. Their loads run from none to several steps."""
    ids = (torch.randn(3000, 130, device="cuda") + torch.linspace(-4, 0, 130, device="cuda")).topk(4).indices
    return make_problem(ids=ids, experts=128, hidden=1040, width=528, device="cuda", **settings).to(
        "cuda", torch.bfloat16
    )


def test_many_experts_of_few_rows():
    problem = many_experts()
    result = solve(TRITON, problem)
    assert_matches_reference(result, problem)

    sums = {name: torch.ones_like(problem.tensors[name], dtype=torch.float32) for name in ("gate_up", "down")}
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in problem.tensors.items()}
    apply_backend(TRITON, problem, leaves, gradient_sums=tuple(sums.values())).backward(problem.upstream)
    assert_matches_reference(result | {name: total - 1 for name, total in sums.items()}, problem)


@pytest.mark.parametrize(("hidden", "width"), [(784, 240), (272, 1552)])
def test_the_tiles_of_fine_and_wide_experts(hidden, width):
    problem = skewed_problem(hidden=hidden, width=width)
    assert_matches_reference(solve(TRITON, problem), problem)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_other_precisions(dtype):
    problem = skewed_problem(dtype)
    assert_matches_reference(solve(TRITON, problem), problem)


def test_the_tiles_of_other_gpus():
    problem = skewed_problem()
    assert_matches_reference(solve_with("PORTABLE", problem), problem)


def test_tensors_that_start_at_odd_addresses():
    problem = skewed_problem(tokens=500)
    for name, tensor in problem.tensors.items():
        problem.tensors[name] = torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view_as(tensor)
    assert_matches_reference(solve(TRITON, problem), problem)


def test_new_token_counts_compile_nothing(monkeypatch):
    solve(TRITON, skewed_problem())
    compiled = []
    monkeypatch.setattr("triton.knobs.runtime.jit_post_compile_hook", lambda **info: compiled.append(info["repr"]))
    for tokens in (0, 1, 4, 32, 33, 512, 4097):
        solve(TRITON, skewed_problem(tokens=tokens))
    assert compiled == []


def test_repeats_bit_for_bit():
    problem = skewed_problem(tokens=30000, biases=BIASES)
    first = solve(TRITON, problem)
    for _ in range(20):
        assert all(torch.equal(tensor, first[name]) for name, tensor in solve(TRITON, problem).items())


def test_opcheck():
    check_operators(skewed_problem(tokens=300, biases=BIASES), None)


def test_a_cuda_graph_follows_new_routings():
    problem, other = skewed_problem(), skewed_problem()
    other.ids = 19 - other.ids
    expected = solve(TRITON, other)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = solve(TRITON, problem)
    problem.ids.copy_(other.ids)
    problem.upstream.copy_(other.upstream)
    for name, tensor in other.tensors.items():
        problem.tensors[name].copy_(tensor)
    graph.replay()
    assert all(torch.equal(result[name], expected[name]) for name in expected)


def test_keeps_little_more_than_the_pre_activation():
    problem, kept = skewed_problem(), []
    inputs = {tensor.data_ptr() for tensor in (*problem.tensors.values(), problem.ids)}
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        solve(TRITON, problem)
    size = sum(tensor.nbytes for tensor in kept if tensor.data_ptr() not in inputs)
    assert 1 <= size / (problem.ids.numel() * 2 * 400 * 2) < 1.02


def test_tokens_and_rows_beyond_32_bit_offsets():
    """Both [T, H] and [R, 2I] pass 2**31 elements. The last tokens must come out as they do alone."""
    ids = torch.ones(200, 1, dtype=torch.long, device="cuda")
    small = make_problem(ids=ids, experts=2, hidden=512, width=256, device="cuda").to("cuda", torch.bfloat16)
    expected = solve(BACKENDS["reference"], small.to("cuda", torch.float32))

    def after_zeros(tensor):
        return torch.nn.functional.pad(tensor, (0, 0, 2**22, 0))

    small.tensors |= {name: after_zeros(small.tensors[name]) for name in ("hidden", "weights")}
    small.ids, small.upstream = after_zeros(ids), after_zeros(small.upstream)
    result = solve(TRITON, small)
    result |= {name: result[name][2**22 :].clone() for name in ("output", "hidden", "weights")}
    torch.cuda.empty_cache()
    assert_close(result, expected, 1e-2)
