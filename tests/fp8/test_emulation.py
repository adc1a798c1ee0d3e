"""The emulation against FP8's definition, and the layer that offers it."""

import pytest
import torch

from moe import MoEConfig, MoELayer, TopKConfig
from moe.errors import UserError
from moe.experts.activations import Activation
from moe.experts.backend import Workload, choose_backend
from moe.experts.fp8.emulation import outer_products, rounded
from moe.model.fp8.linear import Fp8Linear
from moe.registry import BACKENDS
from tests.experts.cases import make_problem, oracle, solve
from tests.fp8.oracle import awkward_rows, cast, solve_experts
from tests.kernels.checks import BIASES
from tests.support import assert_close, relative_error

REFERENCE = BACKENDS["reference"]

pytestmark = pytest.mark.filterwarnings("ignore:Experts of")


def test_rounds_as_pytorchs_own_conversion(device):
    rows = awkward_rows(300).to(device)
    assert torch.equal(rounded(rows).double(), cast(rows))


def test_rounds_every_bf16_value_that_fits():
    values = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    values = values[values.abs() <= 448]
    assert torch.equal(rounded(values), values.to(torch.float8_e4m3fn).float())


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_spoils_its_row_alone(value):
    assert rounded(torch.tensor([[1.0, value], [1.0, 2.0]])).isnan().tolist() == [[True, True], [False, False]]


def test_the_experts_equal_their_definition(device):
    problem = make_problem(tokens=12, sentinels=0.2, fp8=True).to(device, torch.bfloat16)
    assert_close(solve(REFERENCE, problem), solve_experts(problem), 4e-3)


@pytest.mark.parametrize("outlier", [1, 300])
def test_the_experts_cost_what_three_bits_do(outlier):
    """Five casts of 2.7% each. A scale for each row keeps one token's outlier from the others."""
    problem = make_problem(biases=BIASES, fp8=True).to("cpu", torch.bfloat16)
    problem.tensors["hidden"][0, 0] *= outlier
    problem.upstream[0] /= outlier**2
    result, exact = solve(REFERENCE, problem), oracle(problem)
    assert all(tensor.isfinite().all() for tensor in result.values())
    for name in ("output", "hidden", "weights"):
        assert 0.03 < relative_error(result[name][1:], exact[name][1:]) < 0.08
    assert_close(result, exact, 0.08 if outlier == 1 else 0.15)


@pytest.mark.parametrize(("power", "least", "most"), [(0, 0.03, 0.045), (12, 0.03, 0.045), (21, 1, 1)])
def test_a_token_with_a_huge_gradient_leaves_the_others_twelve_binades(power, least, most):
    tokens, rows = torch.randn(64, 32), torch.randn(64, 48)
    tokens[0], tokens[0, 0] = 0, 3 * 2**power
    assert least <= relative_error(outer_products(tokens, rows)[1:], (tokens.T @ rows)[1:]) <= most


def make_layer(hidden=64, width=32, **options):
    return MoELayer(hidden, width, moe=MoEConfig(num_experts=2, num_shared=1), topk=TopKConfig(k=2), **options)


@pytest.mark.parametrize("autocast", [False, True])
def test_the_layer_takes_the_weights_of_any_other(autocast):
    plain, layer, hidden = make_layer(), make_layer(precision="fp8"), torch.randn(2, 8, 64)
    layer.load_state_dict(plain.state_dict())
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        outputs = [each(hidden)[0] for each in (layer, plain)]
    for output in outputs:
        output.float().square().sum().backward()
    assert outputs[0].dtype == outputs[1].dtype and 0.02 < relative_error(*outputs) < 0.08
    assert_close(layer.experts.down_proj.grad, plain.experts.down_proj.grad, 0.08)


@pytest.mark.parametrize(("width", "is_cast"), [(1024, True), (1008, False), (1032, False)])
def test_shared_experts_are_cast_only_where_that_gains(width, is_cast):
    with torch.device("meta"):
        layer = make_layer(1024, width, precision="fp8")
    assert [isinstance(each, Fp8Linear) for each in layer.shared_experts.children()] == [is_cast] * 3


def test_the_layer_warns_of_narrow_experts_and_refuses_other_precisions():
    with pytest.warns(UserWarning, match="64 x 32 are too narrow"):
        make_layer(precision="fp8")
    with pytest.raises(UserError, match="precision=fp4"):
        make_layer(precision="fp4")


@pytest.mark.parametrize(
    ("name", "device", "capability", "dtype", "words"),
    [
        ("auto", "cuda", (8, 0), torch.bfloat16, "backend=triton cannot(.|\n)*GPU has 8.0(.|\n)*backend=reference"),
        ("auto", "cuda", (9, 0), torch.float32, "not from torch.float32"),
        ("auto", "meta", None, torch.bfloat16, "needs an NVIDIA GPU"),
        ("triton", "cpu", None, torch.bfloat16, "8.9 or later.*this run is on the CPU(.|\n)*backend=auto without FP8"),
        ("triton", "cuda", (7, 5), torch.bfloat16, "8.9 or later.*GPU has 7.5"),
        ("grouped_mm", "cpu", None, torch.bfloat16, "backend=grouped_mm cannot run trainer.precision=fp8"),
        ("sonicmoe", "cuda", (9, 0), torch.bfloat16, "has no FP8(.|\n)*backend=triton will run"),
    ],
)
def test_refusals(monkeypatch, name, device, capability, dtype, words):
    monkeypatch.setattr("moe.kernels.support._has_triton", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "This GPU")
    with pytest.raises(UserError, match=words):
        choose_backend(name, Workload(torch.device(device), dtype, Activation(), 64, 32, fp8=True))
