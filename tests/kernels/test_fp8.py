"""The FP8 kernels, in Triton's interpreter and on a GPU, and what they compile to."""

import functools
import json
import re
import subprocess
import sys

import pytest
import torch

from moe.config.layer import ACTIVATIONS
from moe.experts.fp8.keeping import KeptCasts
from moe.kernels.experts.buffers import TILE_ROWS, Casting, empty_schedule
from moe.kernels.fp8.buffers import empty_casts
from moe.kernels.fp8.operators import fp8_product
from moe.kernels.policy import PLAIN
from moe.kernels.support import runs_fp8
from moe.model.fp8.linear import Fp8Linear
from moe.registry import BACKENDS
from tests.experts.cases import apply_backend, differentiate, make_problem, solve
from tests.fp8.oracle import awkward_rows, cast, outer_products, product, scales
from tests.kernels.checks import (
    BIASES,
    check_operators,
    ids_with_counts,
    kept_casts,
    solve_with,
)
from tests.kernels.test_experts_on_gpu import many_experts, skewed_problem
from tests.support import ROOT, assert_close

TRITON, REFERENCE = BACKENDS["triton"], BACKENDS["reference"]
SMALL = {"tokens": 9, "hidden": 32, "width": 16, "experts": 2, "k": 2}
# The interpreter differs from the emulation only in the order of its sums. Hopper keeps 13 bits of those, which
# turns some values of the next cast. Simulated, that costs 0.8e-2 at H = 528, 1.2e-2 at 2048 and 1.7e-2 at 7168.
TOLERANCES = {"cpu": 4e-3, "cuda": 2e-2}


@pytest.fixture(autouse=True)
def skips_older_gpus(request):
    if request.node.get_closest_marker("gpu") and not runs_fp8(torch.device("cuda")):
        pytest.skip("needs a GPU with FP8")


def small_problem(device, **settings):
    return make_problem(**SMALL | settings, fp8=True).to(device, torch.bfloat16)


def assert_matches_emulation(result, problem):
    assert_close(result, solve(REFERENCE, problem), TOLERANCES[problem.ids.device.type])


def assert_casts_are_exact(weight):
    from moe.kernels.fp8.casts import cast_weight, fill_casts

    fill_casts(casts := empty_casts(weight), weight)
    for transposed, source in enumerate((weight, weight.mT)):
        for result in (cast_weight(weight, kept, transposed) for kept in (casts, None)):
            assert torch.equal(result.scales.double(), scales(source)[..., 0])
            assert torch.equal(result.values.double() * result.scales[..., None], cast(source))


def _check_casts(device, width):
    rows = awkward_rows(width).to(device)
    for weight in (torch.stack([rows, -rows.flip(0)]), rows.T.contiguous(), rows.T, rows[:, ::2]):
        assert_casts_are_exact(weight)


@pytest.mark.parametrize("width", [19, 272])
def test_casts_are_exact(on_kernels, width):
    on_kernels(_check_casts, width)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [2048, 7168, 18432])
def test_wide_casts_are_exact(width):
    _check_casts(torch.device("cuda"), width)


def _check_tall_casts(device):
    """Each of a program's loops takes several turns."""
    weight = torch.randn(2, 2100, 24) * 2.0 ** torch.randint(-6, 6, (2, 2100, 1))
    assert_casts_are_exact(weight.to(device, torch.bfloat16))


def test_tall_casts_are_exact(on_kernels):
    on_kernels(_check_tall_casts)


def _check(device, settings):
    problem = small_problem(device, **settings)
    assert_matches_emulation(solve(TRITON, problem), problem)


@pytest.mark.parametrize(
    "settings",
    [
        {"biases": BIASES, "hidden": 35, "width": 19},
        {"tokens": 0},
        {"sentinels": 1.0},
        *(pytest.param({"activation": name}, marks=pytest.mark.slow) for name in ACTIVATIONS),
    ],
    ids=str,
)
def test_the_experts_equal_the_emulation(on_kernels, settings):
    on_kernels(_check, settings)


def _check_tiles(device, layout):
    ids = ids_with_counts([0, TILE_ROWS + 1, 3] if layout else [5, 0, 3])
    problem = small_problem(device, ids=ids, hidden=272, width=144, biases=BIASES, **layout)
    assert_matches_emulation(solve(TRITON, problem), problem)


@pytest.mark.parametrize(
    "layout",
    [{}, *(pytest.param({name: True}, marks=pytest.mark.slow) for name in ("interleaved", "transposed"))],
    ids=str,
)
def test_partial_tiles_and_idle_experts(on_kernels, layout):
    on_kernels(_check_tiles, layout)


def _check_long_run(device):
    from moe.kernels.experts.schedule import build_schedule
    from moe.kernels.fp8.casts import cast_rows
    from moe.kernels.fp8.transposing import transpose_rows, transpose_tokens

    ids = torch.zeros(4100, 1, dtype=torch.long, device=device)
    build_schedule(ids, 1, schedule := empty_schedule(ids, 1, None))
    tokens, rows = torch.randn(2, len(ids), 16, device=device).bfloat16()
    tokens[-1] *= 16
    left, scale = transpose_tokens(cast_rows(tokens), cast_rows(rows).scales, schedule)
    right = transpose_rows(cast_rows(rows).values, schedule)
    assert scale.item() == (scales(tokens) * scales(rows)).max()
    assert_close(scale * (left.double() @ right.double().mT).sum(0), outer_products(tokens, rows))


def test_an_experts_last_row_may_set_its_scale(on_kernels):
    on_kernels(_check_long_run)


def _check_awkward_tokens(device, **sizes):
    problem = small_problem(device, ids=torch.tensor([[0, 1], [1, 0], [0, 2], [2, 3], [1, 2], [0, 1]]), **sizes)
    hidden, upstream = problem.tensors["hidden"], problem.upstream
    hidden[0], upstream[1], hidden[2, 5], upstream[2] = 0, 0, 300, upstream[2] / 300**2
    problem.tensors["gate_up"][0, 3] = problem.tensors["down"][1, :, 2] = 0
    expected = solve(REFERENCE, problem)
    hidden[3] = upstream[3] = problem.tensors["weights"][3] = torch.nan  # it has only sentinels
    result = solve(TRITON, problem, max_slots=9)
    for each in (result, expected):  # or the outlier's token would hide the others
        each["output"][2] /= 300**2
    assert_close(result, expected, TOLERANCES[device.type])

    hidden[4, 0] = torch.inf
    assert apply_backend(TRITON, problem, problem.tensors).isnan().any(1).tolist() == [False] * 4 + [True, False]


def test_zeros_outliers_and_sentinels_are_right_and_an_infinity_shows(on_kernels):
    on_kernels(_check_awkward_tokens)


@pytest.mark.gpu
def test_awkward_tokens_at_widths_that_hoppers_kernels_take():
    _check_awkward_tokens(torch.device("cuda"), hidden=144, width=128)


@pytest.mark.gpu
def test_only_sentinels_at_widths_that_hoppers_kernels_take():
    _check(torch.device("cuda"), {"hidden": 144, "width": 128, "sentinels": 1.0})


def _check_kept_casts(device):
    problem = small_problem(device)
    expected, casts = solve(REFERENCE, problem), kept_casts(problem)
    sums = tuple(torch.ones_like(problem.tensors[name], dtype=torch.float32) for name in ("gate_up", "down"))
    leaves = {name: tensor.requires_grad_() for name, tensor in problem.tensors.items()}
    for name in ("gate_up", "down"):
        leaves[name].detach().fill_(torch.nan)  # nothing but the casts is to be read
    output = apply_backend(TRITON, problem, leaves, casts=casts, gradient_sums=sums)
    output.backward(problem.upstream)
    result = {"output": output, "gate_up": sums[0] - 1, "down": sums[1] - 1}
    assert_close(
        result | {name: leaves[name].grad for name in ("hidden", "weights")}, expected, TOLERANCES[device.type]
    )


def test_kept_casts_are_what_both_passes_read(on_kernels):
    on_kernels(_check_kept_casts)


def _check_operators(device):
    problem = small_problem(device, tokens=4)
    casts = kept_casts(problem)
    check_operators(problem, None, Casting(True, *casts))
    compiled = torch.compile(apply_backend, fullgraph=True, backend="aot_eager")
    assert_matches_emulation(differentiate(functools.partial(compiled, TRITON, problem, casts=casts), problem), problem)
    torch.library.opcheck(fp8_product, (problem.upstream, problem.tensors["down"][0], None, True))


@pytest.mark.slow
def test_the_operators_can_be_traced(on_kernels):
    on_kernels(_check_operators)


def _check_linear(device, tokens, inputs, outputs, way):
    layer = Fp8Linear(torch.nn.Linear(inputs, outputs, bias=False, device=device, dtype=torch.bfloat16))
    hidden, upstream = (torch.randn(tokens, width, device=device).bfloat16() for width in (inputs, outputs))
    hidden[:1], weight, casts = 0, layer.weight.detach(), KeptCasts([layer] if way in ("kept", "compiled") else [])
    if way == "emulated":
        PLAIN.apply_to(layer)
    if way == "compiled":
        layer.compile(fullgraph=True, backend="aot_eager")
    with casts.installed():
        address = layer.casts[0] is not None and layer.casts[0].data_ptr()
    weight.copy_(torch.randn_like(weight))  # as a step would
    with casts.installed():
        assert way not in ("kept", "compiled") or layer.casts[0].data_ptr() == address
        output = layer(hidden.requires_grad_()[None])[0]
        output.backward(upstream)
    assert layer.casts == (None,)
    expected = {"output": product(hidden, weight), "hidden": product(upstream, weight.T)}
    expected["weight"] = upstream.double().T @ hidden.double()
    assert_close({"output": output, "hidden": hidden.grad, "weight": layer.weight.grad}, expected, 4e-3)


@pytest.mark.parametrize(
    ("tokens", "way"),
    [
        (7, "emulated"),
        (7, "each call"),
        (0, "each call"),
        (7, "kept"),
        pytest.param(7, "compiled", marks=pytest.mark.slow),
    ],
)
def test_a_linear_layer_equals_its_definition(on_kernels, tokens, way):
    on_kernels(_check_linear, tokens, 48, 32, way)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "way"), [(4097, "kept"), (1, "each call")])
def test_a_wide_linear_layer(tokens, way):
    _check_linear(torch.device("cuda"), tokens, 5120, 1536, way)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"width": 336},
        {"hidden": 2048, "width": 1024},
        {"activation": "gpt_oss_swiglu", "interleaved": True, "transposed": True},
    ],
    ids=str,
)
def test_programs_that_take_several_tiles(settings):
    problem = skewed_problem(biases=BIASES, fp8=True, **settings)
    first = solve(TRITON, problem)
    assert_matches_emulation(first, problem)
    for _ in range(5):
        assert all(torch.equal(tensor, first[name]) for name, tensor in solve(TRITON, problem).items())


@pytest.mark.gpu
def test_many_experts_of_few_rows():
    problem = many_experts(fp8=True)
    assert_matches_emulation(solve(TRITON, problem), problem)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "offset"), [(torch.float32, 0), (torch.bfloat16, 0), (torch.float32, 1)], ids=str)
def test_running_sums_at_any_address(dtype, offset):
    problem = many_experts(fp8=True)
    expected = solve(REFERENCE, problem)
    before = {name: expected[name].roll(1, 0).to(dtype) for name in ("gate_up", "down")}
    sums = {
        name: each.new_empty(offset + each.numel())[offset:].view_as(each).copy_(each) for name, each in before.items()
    }
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in problem.tensors.items()}
    apply_backend(TRITON, problem, leaves, gradient_sums=tuple(sums.values())).backward(problem.upstream)
    assert_close(sums, {name: each + expected[name].float() for name, each in before.items()}, TOLERANCES["cuda"])


@pytest.mark.gpu
def test_the_kernels_of_other_gpus():
    problem = skewed_problem(biases=BIASES, fp8=True)
    assert_matches_emulation(solve_with("PORTABLE", problem), problem)


@pytest.mark.gpu
def test_experts_as_wide_as_mixtrals():
    problem = small_problem(torch.device("cuda"), tokens=200, hidden=256, width=14336)
    assert_matches_emulation(solve(TRITON, problem), problem)


@pytest.mark.gpu
def test_new_token_counts_compile_nothing(monkeypatch):
    solve(TRITON, skewed_problem(fp8=True))
    compiled = []
    monkeypatch.setattr("triton.knobs.runtime.jit_post_compile_hook", lambda **info: compiled.append(info["repr"]))
    for tokens in (0, 1, 32, 33, 4097):
        solve(TRITON, skewed_problem(tokens=tokens, fp8=True))
    assert compiled == []


def compiled_for(capability, tilings):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.kernels.compile_only", capability, tilings, "fp8"]
    return json.loads(subprocess.check_output(command, cwd=ROOT))


def uses(kernel, pattern):
    return any(re.fullmatch(pattern, instruction) for instruction in kernel["instructions"])


@pytest.mark.slow
def test_hopper_gets_its_fast_instructions():
    """An operand in the wrong layout, or a promoted sum, would compile and be right, and slow."""
    kernels = compiled_for("90", "HOPPER")
    products = {"_project_specialized", "_sum_outer_products_specialized"}
    passes = {"_cast_rows", "_cast_columns", "_cast_activation", "_cast_derivatives", "_transpose"}
    assert {kernel["name"] for kernel in kernels} == products | passes
    for kernel in kernels:
        assert not uses(kernel, r"(ld|st)\.global[:\w]*\.[bu](8|16)|(ld|st)\.shared[:\w]*\.[bu]16"), kernel
        assert kernel["STACK"] == 0 and kernel["SHARED"] <= 227 * 1024, kernel
        if kernel["name"] in products:
            assert uses(kernel, r"wgmma\.mma_async.*k32\.f32\.e4m3\.e4m3") and not uses(kernel, r"mma\..*"), kernel
            assert uses(kernel, r"cp\.async\.bulk\.tensor.*"), kernel
            assert uses(kernel, r"ldmatrix.*trans.*") == ("outer" in kernel["name"]), kernel
            continue  # Triton tells a warp its role in a byte of shared memory
        assert not uses(kernel, r"(ld|st)\.shared[:\w]*\.[bu]8"), kernel
        if kernel["name"] != "_transpose":
            assert uses(kernel, r"cvt\.rn\.satfinite\.e4m3x2\.f32"), kernel  # one rounding, and not two through fp16


@pytest.mark.slow
def test_the_portable_tiles_fit_ada():
    kernels = compiled_for("89", "PORTABLE")
    assert max(kernel["SHARED"] for kernel in kernels) <= 99 * 1024
    assert all(
        uses(kernel, r"mma\.sync.*e4m3.*") for kernel in kernels if not re.search("cast|transpose", kernel["name"])
    )
