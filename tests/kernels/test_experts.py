"""The kernels' logic, in Triton's interpreter. Its bf16 arithmetic is wrong, so fp16 stands in for bf16."""

import functools
import importlib.util
import operator
import subprocess
import sys

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from moe.config.layer import ACTIVATIONS
from moe.experts.activations import Activation
from moe.experts.backend import Workload
from moe.kernels.experts.buffers import TILE_ROWS, empty_schedule
from moe.registry import BACKENDS
from tests.experts.cases import apply_backend, differentiate, make_problem, solve
from tests.kernels.checks import (
    BIASES,
    assert_matches_reference,
    check_operators,
    has_hopper_tiles,
    ids_of_grouped_experts,
    ids_with_counts,
    solve_with,
)
from tests.support import ROOT

TRITON = BACKENDS["triton"]
SMALL = {"tokens": 9, "hidden": 16, "width": 16, "experts": 2, "k": 2}


def _check(settings):
    problem = make_problem(**SMALL | settings)
    assert_matches_reference(solve(TRITON, problem), problem)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(interpreted, activation):
    interpreted(_check, {"activation": activation, "biases": BIASES})


@pytest.mark.parametrize(("hidden", "width"), [(70, 67), (3, 1)])
def test_odd_widths(interpreted, hidden, width):
    interpreted(_check, {"hidden": hidden, "width": width})


@pytest.mark.parametrize("settings", [{"tokens": 0}, {"tokens": 1, "k": 1}, {"sentinels": 1.0}], ids=str)
def test_idle_experts_have_zero_gradients(interpreted, settings):
    interpreted(_check, settings | {"biases": BIASES})


def _check_layout(tilings, hidden, width, layout):
    problem = make_problem(**SMALL | {"hidden": hidden, "width": width}, biases=BIASES, **layout)
    problem = problem.to("cpu", torch.float16)
    assert_matches_reference(solve_with(tilings, problem), problem)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("tilings", "hidden", "width"), [("HOPPER", 272, 144), ("PORTABLE", 40, 72)])
def test_layouts_with_partial_tiles(interpreted, tilings, hidden, width, interleaved, transposed):
    interpreted(_check_layout, tilings, hidden, width, {"interleaved": interleaved, "transposed": transposed})


def _check_skew(device, tilings):
    ids = ids_with_counts([0, 1, TILE_ROWS + 1, 0, 0, 2, 0, 0, 4])
    problem = make_problem(ids=ids, experts=8, hidden=144, width=144).to(device, torch.float16)
    assert_matches_reference(solve_with(tilings if has_hopper_tiles(device) else "PORTABLE", problem), problem)


@pytest.mark.parametrize("tilings", ["HOPPER_NARROW", "HOPPER_FINE", "HOPPER_WIDE"])
def test_experts_of_no_tiles_one_and_several(device, request, tilings):
    run = request.getfixturevalue("interpreted") if device.type == "cpu" else operator.call
    run(_check_skew, device, tilings)


def _check_groups():
    problem = make_problem(ids=ids_of_grouped_experts(), experts=32, hidden=16, width=16).to("cpu", torch.float16)
    assert_matches_reference(solve_with("HOPPER", problem), problem)


def test_experts_that_share_programs(interpreted):
    interpreted(_check_groups)


def _check_sentinels(bounded):
    problem = make_problem(**SMALL, sentinels=0.6, biases=BIASES)
    sentinel = problem.ids >= 2
    poisoned = problem.to("cpu", torch.float32)
    poisoned.tensors["weights"] = problem.tensors["weights"].masked_fill(sentinel, torch.nan)
    poisoned.tensors["hidden"] = problem.tensors["hidden"].masked_fill(sentinel.all(1, keepdim=True), torch.nan)
    poisoned.upstream = problem.upstream.masked_fill(sentinel.all(1, keepdim=True), torch.nan)
    result = solve(TRITON, poisoned, max_slots=int((~sentinel).sum()) if bounded else None)
    assert_matches_reference(result, problem)
    assert sentinel.all(1).any() and not result["weights"][sentinel].any()


@pytest.mark.parametrize("bounded", [False, True])
def test_sentinels_add_nothing_even_if_they_hold_nan(interpreted, bounded):
    interpreted(_check_sentinels, bounded)


def _check_schedule(max_slots):
    from moe.kernels.experts.schedule import build_schedule

    counts = [3, 0, 2 * TILE_ROWS + 1, *[0] * 62, TILE_ROWS, 40]
    ids = ids_with_counts(counts)
    schedule = empty_schedule(ids, 66, max_slots)
    build_schedule(ids, 66, schedule)

    slots = ids.flatten().argsort(stable=True)
    live = min(sum(counts[:-1]), len(schedule.slots))
    rows = slots.argsort().view_as(ids)
    assert schedule.slots.tolist() == slots[:max_slots].tolist()
    assert schedule.tokens.tolist() == (slots[:max_slots] // 2).tolist()
    assert schedule.rows.tolist() == rows.masked_fill(rows >= live, -1).tolist()
    assert schedule.totals.tolist() == [5, live]
    assert schedule.tiles[:5].tolist() == [[0, 0, 3, 0], *[[2, 3, 257, 1]] * 3, [65, 260, live - 260, 4]]
    assert schedule.runs[:3].tolist() == [[2, 3, 257, 1], [65, 260, live - 260, 4], [0, 0, 3, 0]]
    assert sorted(schedule.runs[:, 0].tolist()) == list(range(66))


@pytest.mark.parametrize("max_slots", [None, 300], ids=["unbounded", "bound_too_low"])
def test_the_schedule_is_a_stable_sort(interpreted, max_slots):
    interpreted(_check_schedule, max_slots)


def _check_frozen_experts():
    problem = make_problem(**SMALL)
    frozen = {name: problem.tensors.pop(name) for name in ("gate_up", "down")}
    result = differentiate(lambda tensors: apply_backend(TRITON, problem, tensors | frozen), problem)
    problem.tensors |= frozen
    assert all(torch.equal(tensor, result[name]) for name, tensor in solve(TRITON, problem).items() if name in result)


def test_frozen_experts(interpreted):
    interpreted(_check_frozen_experts)


def _check_operators():
    check_operators(make_problem(**SMALL | {"tokens": 4}, sentinels=0.3, biases=BIASES[1:], transposed=True), 7)


def test_opcheck(interpreted):
    interpreted(_check_operators)


def _check_watchers():
    problem = make_problem(**SMALL)

    def apply(hidden):
        return apply_backend(TRITON, problem, problem.tensors | {"hidden": hidden})

    hidden = torch.randn(2, 9, 16)
    expected = torch.stack([apply(each) for each in hidden])
    assert torch.equal(torch.vmap(apply)(hidden), expected)
    assert torch.equal(make_fx(apply)(hidden[0])(hidden[1]), expected[1])


def test_transforms_and_tracers_see_the_operator(interpreted):
    interpreted(_check_watchers)


def _check_compilation():
    compiled = torch.compile(apply_backend, fullgraph=True, backend="aot_eager")
    for tokens in (5, 7, 9):
        problem = make_problem(**SMALL | {"tokens": tokens}, activation="clamped_swiglu")
        function = functools.partial(compiled, TRITON, problem, max_slots=2 * tokens)
        # The second count makes the sizes dynamic; after that nothing may compile.
        with torch.compiler.set_stance("fail_on_recompile" if tokens == 9 else "default"):
            assert_matches_reference(differentiate(function, problem), problem)


def test_compiles_as_one_graph(interpreted):
    interpreted(_check_compilation)


@pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")
def test_hopper_tiles_fit_its_shared_memory():
    """They nearly fill it, and overflow it if a change stops the compiler from pipelining a load."""
    command = [sys.executable, "-m", "tests.kernels.compile_only", "90", "HOPPER"]
    assert int(subprocess.check_output(command, cwd=ROOT)) <= 227 * 1024


@pytest.mark.parametrize(
    ("device", "capability", "dtype", "words"),
    [
        ("cpu", None, torch.bfloat16, "this run is on the CPU"),
        ("cuda", (7, 5), torch.float16, "Tesla T4 has 7.5"),
        ("cuda", (8, 0), torch.float64, "no kernels for torch.float64"),
    ],
)
def test_unsupported_reasons(monkeypatch, device, capability, dtype, words):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla T4")
    assert words in TRITON.unsupported_reason(Workload(torch.device(device), dtype, Activation(), 64, 32))
