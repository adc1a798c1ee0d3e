"""The fused gate's logic, in Triton's interpreter."""

import functools
from unittest import mock

import pytest
import torch

from moe.kernels.gate.operators import fused_gate
from tests.kernels import gate_checks as checks
from tests.kernels.interpreter import fusing_on_cpu


def _run(check, *shape):
    check(checks.make_problem("cpu", *shape))


@pytest.fixture
def run(interpreted):
    return lambda *arguments: interpreted(fusing_on_cpu, functools.partial(_run, *arguments))


@pytest.mark.parametrize("shape", [(0, 16, 4), (1, 64, 8), (33, 7, 1), (131, 133, 67)], ids=str)
def test_equals_fp64(run, shape):
    run(checks.check, *shape)


def _check_long_parts(problem):
    with mock.patch("moe.kernels.gate.products._PROGRAMS", 2):
        checks.check([each.T.contiguous().T for each in problem])


def test_strided_inputs_and_parts_of_several_steps(run):
    run(_check_long_parts, 260, 16, 5)


@pytest.mark.parametrize("check", [checks.check_frozen, checks.check_operators])
def test_frozen_inputs_and_opcheck(run, check):
    run(check, 3, 16, 4)


@pytest.mark.parametrize("hidden", [torch.zeros(2, 8), torch.zeros(2, 7).bfloat16()], ids=["dtype", "width"])
def test_refusals(hidden):
    with pytest.raises(ValueError, match="needs bf16 hidden"):
        fused_gate(hidden, torch.zeros(4, 8))
