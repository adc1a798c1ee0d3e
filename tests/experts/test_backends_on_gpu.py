"""What only a GPU can show: real sizes, host syncs, compilation and 64-bit offsets."""

import pytest
import torch

from moe.experts.activations import Activation
from moe.experts.backend import Workload
from moe.registry import BACKENDS
from tests.experts.cases import make_problem, solve
from tests.support import assert_close, relative_error

pytestmark = pytest.mark.gpu


@pytest.fixture(params=[name for name in BACKENDS if name != "reference"])
def backend(request):
    module = BACKENDS[request.param]
    if reason := module.unsupported_reason(Workload(torch.device("cuda"), torch.bfloat16, Activation(), 64, 32)):
        pytest.skip(f"{request.param} {reason}")
    yield module
    torch.cuda.empty_cache()


def bf16_problem(**sizes):
    return make_problem(device="cuda", **sizes).to("cuda", torch.bfloat16)


@pytest.mark.parametrize("sentinels", [0.0, 0.5])
def test_real_size_against_fp32(backend, sentinels):
    problem = bf16_problem(tokens=8192, hidden=1024, width=384, experts=160, k=8, sentinels=sentinels)
    result, expected = solve(backend, problem), solve(BACKENDS["reference"], problem.to("cuda", torch.float32))
    print(
        backend.function.__module__,
        sentinels,
        {name: f"{relative_error(result[name], expected[name]):.1e}" for name in expected},
    )
    assert_close(result, expected, 2e-2)


def test_no_host_sync(backend):
    problem = bf16_problem(sentinels=0.3)
    expected = solve(backend, problem)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = solve(backend, problem)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(torch.equal(result[name], expected[name]) for name in expected)


def test_no_compilation_or_tuning_for_new_row_counts(backend, monkeypatch):
    import triton

    solve(backend, bf16_problem())
    events = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **info: events.append(info["repr"]))
    monkeypatch.setattr(triton.testing, "do_bench", lambda *args, **kwargs: events.append("tuning"))
    if backend is BACKENDS["sonicmoe"]:
        monkeypatch.setattr("cutlass.cute.compile", lambda *args, **kwargs: events.append("CuTe"))
    for tokens in (0, 1, 2, 3, 15, 16, 17, 31, 64, 100, 127, 128, 255, 333, 512, 1000, 1023, 2048, 4097, 10000):
        problem = bf16_problem(tokens=tokens, sentinels=0.5)
        solve(backend, problem, max_slots=int((problem.ids < 6).sum()))
    assert events == []


def test_offsets_beyond_32_bits(backend):
    small = bf16_problem(ids=torch.zeros(64, 1, dtype=torch.long, device="cuda"), experts=1, hidden=2048, width=1024)
    expected = solve(BACKENDS["reference"], small.to("cuda", torch.float32))
    for name in ("gate_up", "down"):  # gate_up becomes 513 x 2048 x 2048, with the tokens at its far end
        last = small.tensors[name]
        small.tensors[name] = torch.cat([last.new_zeros(512, *last.shape[1:]), last])
    small.ids += 512
    result = solve(backend, small)
    assert not result["gate_up"][:512].any()
    assert_close(result | {name: result[name][512:] for name in ("gate_up", "down")}, expected, 2e-2)
