import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from moe.kernels import pypto_gate
from moe.kernels.pypto_gate import PyPTOError, check, gate_logits, gate_logits_out

CPU = torch.device("cpu")


def matmul(hidden, weight, out):
    assert len(hidden) and hidden.is_contiguous() and weight.is_contiguous()
    torch.mm(hidden, weight.T, out=out)


@pytest.fixture
def npu(monkeypatch):
    """Lets the CPU pass for an NPU, on which `npu.kernel` is what PyPTO compiled."""
    npu = SimpleNamespace(kernel=matmul, get_npu_format=lambda tensor: 2, npu=SimpleNamespace(device=nullcontext))
    monkeypatch.setitem(sys.modules, "torch_npu", npu)
    monkeypatch.setattr(pypto_gate, "_require_hardware", lambda device: None)
    monkeypatch.setattr(pypto_gate, "_cached_kernel", lambda hidden_size, num_experts: npu.kernel)
    return npu


def operands(tokens):
    """A square weight, so that a missing transpose changes values rather than shapes, and strided tokens."""
    generator = torch.Generator().manual_seed(0)
    hidden, weight = torch.randn(8, tokens, generator=generator).T, torch.randn(8, 8, generator=generator)
    return hidden.requires_grad_(), weight.requires_grad_()


def assert_equals_matmul(logits, hidden, weight):
    expected = hidden @ weight.T
    assert_close(logits, expected)
    assert_close(*(torch.autograd.grad(y, (hidden, weight), expected.detach().cos()) for y in (logits, expected)))


@pytest.mark.parametrize("tokens", [0, 1, 131])
def test_logits_and_gradients_equal_matmul(npu, tokens):
    hidden, weight = operands(tokens)
    assert_equals_matmul(gate_logits(hidden, weight), hidden, weight)


def test_a_frozen_gate_passes_an_fp32_gradient_under_autocast(npu):
    hidden, weight = operands(5)
    with torch.autocast("cpu", torch.bfloat16):
        gate_logits(hidden, weight.detach()).sum().backward()
    assert_close(hidden.grad, weight.sum(0).expand(5, 8))


def test_the_kernel_writes_straight_to_the_callers_buffer(npu):
    addresses = []
    npu.kernel = lambda hidden, weight, out: addresses.append(out.data_ptr())
    out = torch.empty(5, 8)
    gate_logits_out(torch.ones(5, 4), torch.ones(8, 4), out)
    assert addresses == [out.data_ptr()]


def test_both_operators_compile_without_a_graph_break(npu):
    compiled = torch.compile(lambda *args: gate_logits(*args), fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 131):
        hidden, weight = operands(tokens)
        assert_equals_matmul(compiled(hidden, weight), hidden, weight)
    out = torch.empty(131, 8)
    with torch.no_grad():
        torch.compile(lambda *args: gate_logits_out(*args), fullgraph=True, backend="aot_eager")(hidden, weight, out)
    assert_close(out, hidden @ weight.T)


@pytest.mark.parametrize(
    "change",
    [
        {"hidden": torch.ones(5, 4).bfloat16()},
        {"hidden": torch.ones(5, 4, 1)},
        {"weight": torch.ones(3, 5)},
        {"out": torch.empty(4, 3)},
        {"out": torch.empty(3, 5).T},
    ],
)
def test_wrong_operands_are_refused(npu, change):
    with pytest.raises(ValueError, match="The gate needs"):
        gate_logits_out(**{"hidden": torch.ones(5, 4), "weight": torch.ones(3, 4), "out": torch.empty(5, 3)} | change)


def test_the_blocked_format_is_refused(npu):
    npu.get_npu_format = lambda tensor: 29
    with pytest.raises(PyPTOError, match="FRACTAL_NZ"):
        gate_logits(*operands(5))


@pytest.mark.parametrize("call", [lambda: gate_logits(*operands(5)), lambda: check(8, 4, CPU)], ids=["call", "check"])
@pytest.mark.parametrize(("home", "message"), [("", r"simulation mode.*set_env\.sh"), ("cann", "cannot run on cpu")])
def test_it_runs_on_an_npu_or_not_at_all(monkeypatch, call, home, message):
    monkeypatch.setenv("ASCEND_HOME_PATH", home)
    with pytest.raises(PyPTOError, match=message):
        call()


def test_a_missing_pypto_names_the_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "pypto", None)
    with pytest.raises(PyPTOError, match="pip install pypto"):
        pypto_gate.build_kernel(8, 4)


def test_the_check_accepts_matmul_and_draws_no_global_random_numbers(npu):
    state = torch.get_rng_state()
    check(5120, 160, CPU)
    assert torch.equal(torch.get_rng_state(), state)


def writes_nothing(hidden, weight, out):
    pass


def skips_the_partial_tile(hidden, weight, out):
    whole = len(hidden) // 128 * 128
    out[:whole] = hidden[:whole] @ weight.T


def overruns(hidden, weight, out):
    out.as_strided((len(out) + 1, out.shape[1]), out.stride()).zero_()
    matmul(hidden, weight, out)


def rounds_its_inputs(hidden, weight, out):
    matmul(hidden.half().float(), weight.half().float(), out)


def does_not_compile(hidden, weight, out):
    raise ValueError("bad tile")


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (writes_nothing, "unwritten"),
        (skips_the_partial_tile, "unwritten"),
        (overruns, "past the end"),
        (rounds_its_inputs, "differs from matmul"),
        (does_not_compile, "failed: bad tile"),
    ],
)
def test_the_check_catches_a_broken_kernel(npu, kernel, message):
    npu.kernel = kernel
    with pytest.raises(PyPTOError, match=message):
        check(64, 8, CPU)


COMPILE = """
import sys, torch
from moe.kernels.pypto_gate import build_kernel
T, H, E = map(int, sys.argv[1:])
build_kernel(H, E, run_mode="SIM")(torch.ones(T, H), torch.ones(E, H), torch.empty(T, E))
"""


@pytest.mark.skipif(os.environ.get("MOE_TEST_PYPTO") != "1", reason="set MOE_TEST_PYPTO=1 with pypto 0.2.0 installed")
@pytest.mark.parametrize(("tokens", "hidden_size", "num_experts"), [(259, 5120, 160), (3, 36, 6)])
def test_the_real_pypto_compiles_the_kernel(tmp_path, tokens, hidden_size, num_experts):
    # A process of its own: PyPTO loads its libraries globally, and writes to the working and home directories.
    paths = [str(Path(pypto_gate.__file__).parents[2]), *(str(Path(entry).resolve()) for entry in sys.path)]
    result = subprocess.run(
        [sys.executable, "-c", COMPILE, *map(str, (tokens, hidden_size, num_experts))],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths), "ASCEND_PROCESS_LOG_PATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    (program,) = tmp_path.glob("output/*/program.json")
    assert "A_MUL_B" in program.read_text()  # the cube unit's multiply
