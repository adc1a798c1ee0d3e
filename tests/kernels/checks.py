"""Checks of the fused experts that run both in the interpreter and on a GPU."""

from unittest import mock

import torch

from moe.kernels.experts import operators
from moe.kernels.experts.buffers import NO_CASTING, TILE_ROWS, Inputs
from moe.kernels.fp8.buffers import empty_casts
from moe.registry import BACKENDS
from tests.experts.cases import solve
from tests.support import assert_close

BIASES = ("gate_up_bias", "down_bias")
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def ids_with_counts(counts):
    """[T, 2], shuffled. The last count is the sentinels'."""
    ids = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    return ids[torch.randperm(len(ids))].view(-1, 2)


def ids_of_grouped_experts():
    """Of 32 experts, which share a weight gradient's programs in pairs. The first pair differs by a whole step."""
    return ids_with_counts([*[TILE_ROWS + 1] * 5, 0, 3, 1, 2, *[0] * 23, 1])


def has_hopper_tiles(device):
    return device.type == "cpu" or torch.cuda.get_device_capability(device)[0] == 9


def forced_tilings(name):
    """A named set of tile shapes, whatever the device would choose."""
    from moe.kernels.experts import passes, tiling

    return mock.patch.object(passes, "choose_tilings", return_value=getattr(tiling, name))


def solve_with(tilings, problem, **options):
    with forced_tilings(tilings + "_FP8" * problem.fp8):
        return solve(BACKENDS["triton"], problem, **options)


def assert_matches_reference(result, problem):
    expected = solve(BACKENDS["reference"], problem.to(problem.ids.device, torch.float64))
    assert_close(result, expected, TOLERANCES[problem.upstream.dtype])


def check_operators(problem, max_slots, casting=NO_CASTING):
    tensors = {
        name: tensor.mT if problem.transposed and tensor.ndim == 3 else tensor
        for name, tensor in problem.tensors.items()
    }
    form = (problem.activation, None, problem.interleaved)
    leaves = Inputs(**{name: tensor.detach().requires_grad_() for name, tensor in tensors.items()})
    torch.library.opcheck(operators.forward, (*leaves, problem.ids, *form, max_slots, None, None, *casting))

    inputs = Inputs(**tensors)
    _, pre_activation, *schedule = operators.forward(*inputs, problem.ids, *form, max_slots, None, None, *casting)
    wanted = [tensor is not None for tensor in inputs]
    torch.library.opcheck(
        operators.backward, (problem.upstream, *inputs, problem.ids, pre_activation, schedule, *form, *casting, wanted)
    )


def kept_casts(problem):
    from moe.kernels.fp8.casts import fill_casts

    casts = tuple(empty_casts(problem.tensors[name]) for name in ("gate_up", "down"))
    for name, each in zip(("gate_up", "down"), casts, strict=True):
        fill_casts(each, problem.tensors[name])
    return casts
