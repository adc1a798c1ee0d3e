"""The compiled gate, at real sizes."""

import functools

import pytest
import torch

from moe.routing.gate import Gate
from tests.kernels import gate_checks as checks

pytestmark = pytest.mark.gpu

make_problem = functools.partial(checks.make_problem, "cuda")


@pytest.fixture(autouse=True)
def fp32_sums():
    """By default cuBLAS may add a small product's partial sums in bf16, which would hide a missing term."""
    matmul = torch.backends.cuda.matmul
    before, matmul.allow_bf16_reduced_precision_reduction = matmul.allow_bf16_reduced_precision_reduction, False
    yield
    matmul.allow_bf16_reduced_precision_reduction = before


@pytest.mark.parametrize("shape", [(16384, 5120, 160), (4099, 1000, 8), (300, 136, 67)], ids=str)
def test_equals_fp64(shape):
    checks.check(make_problem(*shape))


def test_long_sums_of_one_sign_do_not_drift():
    checks.check(make_problem(16384, 5120, 160, mean=2.0))


def test_new_token_counts_compile_nothing(monkeypatch):
    checks.solve(*make_problem(100, 5120, 160))
    compiled = []
    monkeypatch.setattr("triton.knobs.runtime.jit_post_compile_hook", lambda **info: compiled.append(info["repr"]))
    for tokens in (0, 1, 16, 33, 128, 129, 4097):
        checks.check(make_problem(tokens, 5120, 160))
    assert compiled == []


def test_the_module_uses_it_and_repeats_bit_for_bit():
    problem = hidden, weight, upstream = make_problem(16384, 5120, 160)
    expected = checks.solve(*problem)
    gate = Gate(5120, 160, bias=False).cuda()
    gate.load_state_dict({"weight": weight})
    leaves = hidden.requires_grad_(), gate.weight
    for _ in range(10):
        with torch.autocast("cuda", torch.bfloat16):
            logits = gate(hidden)
        assert all(map(torch.equal, (logits, *torch.autograd.grad(logits, leaves, upstream)), expected))


def test_a_cuda_graph_follows_new_inputs():
    problem, other = make_problem(1000, 5120, 160), make_problem(1000, 5120, 160)
    expected = checks.solve(*other)
    # cuBLAS keeps a workspace for each stream, which must be there before the capture.
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        checks.solve(*problem)
    with torch.cuda.graph(graph, stream=stream):
        result = checks.solve(*problem)
    for tensor, new in zip(problem, other, strict=True):
        tensor.copy_(new)
    graph.replay()
    assert all(map(torch.equal, result, expected))


@pytest.mark.parametrize("check", [checks.check_frozen, checks.check_operators])
def test_frozen_inputs_and_opcheck(check):
    check(make_problem(300, 5120, 160))
