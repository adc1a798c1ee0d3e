"""What every backend must do. Each built-in one runs wherever it says that it can."""

import contextlib
from dataclasses import dataclass, replace

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from moe.config.layer import ACTIVATIONS
from moe.experts.activations import Activation
from moe.experts.backend import Workload
from moe.registry import BACKENDS
from tests.experts.cases import apply_backend, differentiate, make_problem, oracle, solve
from tests.experts.sonic_sources import sonic_from
from tests.npu.stand_in import npu_stand_in
from tests.support import assert_close, relative_error

pytestmark = pytest.mark.filterwarnings("ignore:backend=sonicmoe takes a slower path")

BIASES = ("gate_up_bias", "down_bias")
# Stand-ins that let an accelerator's backend run its own logic on a CPU.
DOUBLES = {
    "sonicmoe-package_double": lambda folder: sonic_from("package", folder),
    "sonicmoe-hub_double": lambda folder: sonic_from("hub", folder),
    "sonicmoe-public_double": lambda folder: sonic_from("hub", folder, known=False),
    "sonicmoe-masked_double": lambda folder: sonic_from("hub", folder, known=False, fault="raises"),
    "npu-fused_double": lambda folder: npu_stand_in(),
    "npu-unfused_double": lambda folder: npu_stand_in(routing_map_ops=False),
}


@dataclass
class Target:
    name: str
    device: torch.device
    dtype: torch.dtype
    tolerance: float

    @property
    def backend(self):
        return BACKENDS[self.name]

    def unsupported_reason(self, activation="swiglu", hidden=64, width=32):
        return self.backend.unsupported_reason(
            Workload(self.device, torch.bfloat16, Activation(activation), hidden, width)
        )

    def problem(self, **settings):
        sizes = {key: settings[key] for key in ("activation", "hidden", "width") if key in settings}
        if reason := self.unsupported_reason(**sizes):
            pytest.skip(f"{self.name} {reason}")
        return make_problem(**settings).to(self.device, self.dtype)

    def check(self, problem, **options):
        assert_close(solve(self.backend, problem, **options), oracle(problem), self.tolerance)


def _targets():
    cpu = [name for name in BACKENDS if not Target(name, torch.device("cpu"), torch.float32, 0).unsupported_reason()]
    gpu = [pytest.param(f"{name}-cuda", marks=pytest.mark.gpu) for name in BACKENDS if name != "npu"]
    return [*(f"{name}-cpu" for name in cpu), *DOUBLES, *gpu]


@pytest.fixture(params=_targets(), scope="module")
def target(request, tmp_path_factory):
    name, place = request.param.split("-")
    double = DOUBLES.get(request.param, lambda folder: contextlib.nullcontext())
    with double(tmp_path_factory.mktemp(name)):
        if place == "cuda":
            yield Target(name, torch.device("cuda"), torch.bfloat16, 2e-2)
        else:
            yield Target(name, torch.device("cpu"), torch.float32, 1e-5)


@contextlib.contextmanager
def nan_scratch(device):
    """Whatever `torch.empty` hands out is full of NaN."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        poison = [torch.full((size,), torch.nan, device=device) for size in [2**17] * 256 + [2**26]]
        del poison
        yield
        return
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(target, activation):
    target.check(target.problem(activation=activation))


@pytest.mark.parametrize("biases", [(), BIASES, BIASES[:1], BIASES[1:]], ids="+".join)
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
def test_layouts_and_biases(target, biases, interleaved, transposed):
    target.check(target.problem(biases=biases, interleaved=interleaved, transposed=transposed, sentinels=0.2))


@pytest.mark.parametrize("share", [0.3, 0.95, 1.0])
@pytest.mark.parametrize("biases", [(), BIASES], ids="+".join)
def test_sentinels_add_nothing_even_with_nan_in_scratch_buffers(target, share, biases):
    problem = target.problem(sentinels=share, biases=biases)
    expected = oracle(problem)
    sentinel = problem.ids >= 6
    problem.tensors["weights"][sentinel] = torch.nan
    problem.tensors["hidden"][sentinel.all(1)] = torch.nan
    busiest = max(1, int(problem.ids.flatten().bincount(minlength=6)[:6].max()))
    for hints in ({}, {"max_slots": int((~sentinel).sum())}, {"max_slots": 6 * busiest, "capacity": busiest}):
        with nan_scratch(target.device):
            result = solve(target.backend, problem, **hints)
        assert_close(result, expected, target.tolerance)
        assert not result["weights"][sentinel].any()


@pytest.mark.parametrize(("hidden", "width"), [(64, 32), (72, 40), (10, 7), (3, 1)])
def test_uneven_counts_and_widths(target, hidden, width):
    ids = torch.arange(4).repeat_interleave(torch.tensor([0, 1, 7, 9]))[:, None]
    problem = target.problem(ids=ids, experts=4, hidden=hidden, width=width)
    with nan_scratch(target.device):
        target.check(problem)


@pytest.mark.parametrize("tokens", [0, 1])
def test_idle_experts_have_zero_gradients(target, tokens):
    target.check(target.problem(tokens=tokens, biases=BIASES))


@settings(max_examples=20)
@given(
    seed=st.integers(0, 2**16),
    tokens=st.integers(1, 300),
    k=st.integers(1, 6),
    sentinels=st.sampled_from([0, 0.5]),
    skew=st.sampled_from([0, 3]),
)
def test_random_routings(target, seed, tokens, k, sentinels, skew):
    torch.manual_seed(seed)
    ids = (torch.randn(tokens, 6) + skew * torch.randn(6)).topk(k).indices
    target.check(target.problem(ids=ids.masked_fill(torch.rand(ids.shape) < sentinels, 6)))


def test_gate_and_up_halves():
    problem = make_problem(ids=torch.zeros(1, 1, dtype=torch.long), experts=1, hidden=2, width=2)
    gate_up = torch.tensor([[[1.0, 0], [2, 0], [3, 0], [4, 0]]])
    tensors = {"hidden": torch.eye(2)[:1], "weights": torch.ones(1, 1), "gate_up": gate_up, "down": torch.eye(2)[None]}
    for name in ("reference", "grouped_mm"):
        assert_close(apply_backend(BACKENDS[name], problem, tensors), [[2.1932, 7.0464]], 2e-5)
    assert_close(oracle(replace(problem, tensors=tensors))["output"], [[2.1932, 7.0464]], 2e-5)


def test_an_all_zero_result_fails_the_comparison():
    assert relative_error(torch.zeros(4), torch.full((4,), 1e-9)) == 1
    with pytest.raises(AssertionError):
        assert_close(torch.full((4,), torch.nan), torch.ones(4))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(target, mode):
    problem = target.problem(sentinels=0.2)
    with mode():
        output = apply_backend(target.backend, problem, problem.tensors)
    assert_close(output, oracle(problem)["output"], target.tolerance)


def test_backward_from_a_bare_sum(target):
    problem = target.problem(tokens=96)
    problem = replace(problem, upstream=problem.upstream.new_ones(()).expand_as(problem.upstream))
    target.check(problem)


def test_autocast_computes_in_bf16_and_gives_fp32_gradients(target):
    problem = target.problem(sentinels=0.2).to(target.device, torch.float32)

    def under_autocast(tensors):
        with torch.autocast(target.device.type, torch.bfloat16):
            return apply_backend(target.backend, problem, tensors)

    result = differentiate(under_autocast, problem)
    assert result["output"].dtype == torch.bfloat16 and result["gate_up"].dtype == torch.float32
    assert_close(result, oracle(problem), 2e-2)
    assert torch.equal(result["output"], solve(target.backend, problem.to(target.device, torch.bfloat16))["output"])


def test_dtensor_weights(target):
    problem = target.problem(biases=BIASES)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = DeviceMesh.from_group(dist.group.WORLD, target.device.type)
        sharded = {
            name: DTensor.from_local(problem.tensors[name], mesh, [Shard(0)]) for name in ("gate_up", "down", *BIASES)
        }
        result = solve(target.backend, replace(problem, tensors=problem.tensors | sharded))
        result |= {name: result[name].to_local() for name in sharded}
    finally:
        dist.destroy_process_group()
    assert_close(result, oracle(problem), target.tolerance)


def test_compiles_as_one_graph_for_every_token_count(target):
    if target.name in ("reference", "npu"):
        pytest.skip("runs outside the compiled graph")
    torch.compiler.reset()
    compiler = "inductor" if target.device.type == "cuda" else "aot_eager"
    compiled = torch.compile(apply_backend, fullgraph=True, backend=compiler)
    for tokens in (100, 77, 131):
        problem = target.problem(tokens=tokens, sentinels=0.2, biases=BIASES)
        # The second count makes the size dynamic; after that nothing may compile.
        with torch.compiler.set_stance("fail_on_recompile" if tokens == 131 else "default"):
            result = differentiate(lambda tensors, problem=problem: compiled(target.backend, problem, tensors), problem)
        assert_close(result, oracle(problem), target.tolerance)


def test_a_backend_that_takes_adapters_equals_merged_matrices(target):
    if not target.backend.adapters:
        pytest.skip(f"{target.name} gets merged matrices")
    target.check(target.problem(rank=5, sentinels=0.3, biases=BIASES))
