"""Loading SonicMoE, checking its build, and what its paths add. test_backends.py checks what it computes."""

import importlib.util
import warnings
from dataclasses import replace

import kernels
import pytest
import torch
from huggingface_hub import HfApi, constants
from torch.utils.checkpoint import checkpoint

from moe import MoEConfig, MoELayer, TopKConfig
from moe.errors import UserError
from moe.experts.activations import Activation
from moe.experts.backend import Workload, choose_backend
from moe.experts.sonicmoe import backend as sonicmoe
from moe.experts.sonicmoe import public
from moe.experts.sonicmoe.loading import load_sonic
from moe.registry import BACKENDS
from tests.experts.cases import apply_backend, differentiate, make_problem, oracle, solve
from tests.experts.sonic_sources import sonic_from, write_hub_kernel
from tests.support import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:backend=sonicmoe takes a slower path")

SONIC = BACKENDS["sonicmoe"]
WORKLOAD = Workload(torch.device("cpu"), torch.bfloat16, Activation(), 64, 32)
MATRICES = ("gate_up", "down")


def refusal(workload=WORKLOAD):
    with pytest.raises(UserError, match=r"backend=sonicmoe cannot run(?s:.*)backend=\w+ will run here") as error:
        choose_backend("sonicmoe", workload)
    return str(error.value)


def test_needs_hopper(monkeypatch):
    assert "this run is on the CPU" in refusal()
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA A100")
    assert "NVIDIA A100 has 8.0" in sonicmoe.unsupported_reason(replace(WORKLOAD, device=torch.device("cuda")))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"activation": Activation("clamped_swiglu")}, "moe.activation=clamped_swiglu"),
        ({"activation": Activation("gpt_oss_swiglu")}, "moe.activation=gpt_oss_swiglu"),
        ({"activation": Activation("reglu")}, "moe.activation=reglu"),
        ({"dtype": torch.float32}, "trainer.precision=bf16"),
        ({"width": 20}, "model.expert_width=20"),
    ],
)
def test_refuses_what_it_would_get_wrong(tmp_path, change, words):
    with sonic_from("package", tmp_path):
        assert words in refusal(replace(WORKLOAD, **change))


def test_says_what_to_install(monkeypatch, tmp_path):
    with sonic_from("package", tmp_path):
        monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
        assert "pip install '.[kernels]'" in refusal()


@pytest.mark.parametrize("route", ["package", "hub"])
@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("", "moe_general_routing_inputs and enums.ActivationType"),
        ("import cutlass_gone", "No module named 'cutlass_gone'"),
    ],
)
def test_a_broken_build_is_explained(tmp_path, route, source, words):
    with sonic_from(route, tmp_path) as folder:
        (folder / "__init__.py").write_text(source)
        message = refusal()
    assert words in message and str(tmp_path) in message
    for version in (f"torch {torch.__version__}", f"kernels {kernels.__version__}", "CUDA", "nvidia-cutlass-dsl"):
        assert version in message


def test_the_hub_kernel_loads_once_at_the_pinned_version(tmp_path, monkeypatch):
    calls, get_kernel = [], kernels.get_kernel
    monkeypatch.setattr(kernels, "get_kernel", lambda *a, **k: calls.append((a, k["version"])) or get_kernel(*a, **k))
    layer = MoELayer(64, 32, moe=MoEConfig(num_experts=4), topk=TopKConfig(k=2), backend="sonicmoe").bfloat16()
    with sonic_from("hub", tmp_path):
        for _ in range(3):
            layer(torch.randn(5, 64).bfloat16())
    assert calls == [(("kernels-community/sonic-moe",), 4)]


@pytest.fixture
def offline_node(tmp_path, monkeypatch):
    """It has an empty cache in `tmp_path`, and nobody has set `HF_HUB_OFFLINE`. Yields the publishers asked about."""
    asked, find_spec = [], importlib.util.find_spec

    def unreachable(api, publisher):
        asked.append(publisher)
        raise ConnectionError("no route to the Hub")

    with sonic_from("hub", tmp_path / "unused"), monkeypatch.context() as patch:
        patch.delenv("LOCAL_KERNELS")
        patch.setenv("KERNELS_CACHE", str(tmp_path))
        patch.setattr(importlib.util, "find_spec", lambda name, *a: None if name == "sonicmoe" else find_spec(name, *a))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(HfApi, "get_organization_overview", unreachable)
        yield asked


def test_a_cached_hub_kernel_loads_without_the_network(tmp_path, offline_node):
    repo, commit = tmp_path / "kernels--kernels-community--sonic-moe", "c0ffee00" * 5
    write_hub_kernel(repo / "snapshots" / commit)
    (repo / "refs").mkdir()
    (repo / "refs" / "v4").write_text(commit)
    problem = make_problem()
    assert_close(solve(SONIC, problem), oracle(problem))
    assert offline_node == [] and constants.HF_HUB_OFFLINE is False


def test_a_download_still_asks_about_the_publisher(offline_node):
    message = refusal()
    assert offline_node == ["kernels-community"]
    assert "sonic-moe (version 4)" in message and "not available in the local cache" in message


def calls(kind):
    """The rows of each product of that kind that the stand-in has computed."""
    return [rows for each, rows in load_sonic().module.calls if each == kind]


def checked():
    """Runs the check, and forgets its products. Returns the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert sonicmoe.unsupported_reason(WORKLOAD) is None
    load_sonic().module.calls.clear()
    return "".join(str(each.message) for each in caught if "sonicmoe" in str(each.message))


@pytest.mark.parametrize(("route", "known"), [("package", True), ("hub", True), ("hub", False)])
def test_sentinels_cost_no_matrix_work(tmp_path, route, known):
    problem = make_problem(sentinels=0.7)
    with sonic_from(route, tmp_path, known):
        said = checked()
        solve(SONIC, problem)
        assert calls("forward") == [int((problem.ids < 6).sum())]
    assert ("slower path" in said) != known and "weight 0" not in said


@pytest.mark.parametrize(
    ("route", "fault", "words"),
    [
        ("hub", "scratch", "the output nan"),
        ("hub", "gradient", "relative errors of hidden's gradient"),
        ("hub", "gradient_with_biases", "down_bias's gradient"),
        ("hub", "raises", "an expert id is out of range"),
        ("package", None, "the package does not take them"),
    ],
)
def test_a_build_that_gets_sentinels_wrong_never_sees_one(tmp_path, route, fault, words):
    problem = make_problem(sentinels=0.5, biases=("down_bias",))
    with sonic_from(route, tmp_path, known=False, fault=fault):
        said = checked()
        assert_close(solve(SONIC, problem), oracle(problem))
    assert words in said and "at weight 0" in said


def test_products_that_do_not_add_to_a_sum_are_not_used(tmp_path):
    with sonic_from("hub", tmp_path) as folder:
        file = folder / "quack" / "gemm_interface.py"
        file.write_text(file.read_text().replace("if add_to_output", "if False"))
        assert "directly failed: relative errors of gate_up's gradient" in checked()


def test_a_build_that_is_wrong_on_every_path_stops_the_run(tmp_path):
    with sonic_from("hub", tmp_path, known=False, fault="everything"):
        assert "relative errors of the output 1" in refusal() and "nvidia-cutlass-dsl" in refusal()
        with pytest.raises(UserError, match="cannot compute with the Hub kernel"):
            solve(SONIC, make_problem())


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")])
def test_the_check_neither_feels_nor_changes_the_callers_state(tmp_path, mode):
    state = torch.get_rng_state()
    with sonic_from("hub", tmp_path), mode():
        assert checked() == ""
    assert torch.equal(torch.get_rng_state(), state) and torch.get_deterministic_debug_mode() == 0


def test_the_check_refuses_to_run_inside_a_capture(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with sonic_from("hub", tmp_path):
        assert "before a CUDA graph" in sonicmoe.unsupported_reason(replace(WORKLOAD, device=torch.device("cuda", 0)))
        assert calls("forward") == []


@pytest.fixture
def ready(device, tmp_path):
    """The stand-in on a CPU, and the real build on a GPU. Yields a maker of problems, and their tolerance."""
    torch.compiler.reset()
    if device.type == "cpu":
        with sonic_from("hub", tmp_path):
            yield make_problem, 1e-5
    elif reason := sonicmoe.unsupported_reason(replace(WORKLOAD, device=device)):
        pytest.skip(reason)
    else:
        yield lambda **sizes: make_problem(**sizes).to(device, torch.bfloat16), 2e-2


def with_checkpoint(function):
    return lambda *arguments: checkpoint(function, *arguments, use_reentrant=False)


@pytest.mark.parametrize("mode", ["eager", "fp32", "compiled", "compiled+checkpoint"])
def test_adds_to_the_gradient_sums_itself(ready, mode):
    make, tolerance = ready
    problem = make(sentinels=0.3, ids=torch.randint(5, (100, 1)) + torch.tensor([0, 6]))  # expert 5 is idle
    expected = oracle(problem)
    sums = [
        torch.ones_like(problem.tensors[name], dtype=torch.float32 if mode == "fp32" else None) for name in MATRICES
    ]

    def function(tensors):
        return apply_backend(SONIC, problem, tensors, gradient_sums=tuple(sums))

    function = with_checkpoint(function) if "checkpoint" in mode else function
    if "compiled" in mode:
        function = torch.compile(function, fullgraph=True, backend="inductor" if problem.ids.is_cuda else "aot_eager")
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in problem.tensors.items()}
    for _ in range(2):
        function(leaves).backward(problem.upstream)
    assert [leaves[name].grad for name in MATRICES] == [None, None]
    assert_close(dict(zip(MATRICES, sums, strict=True)), {name: 1 + 2 * expected[name] for name in MATRICES}, tolerance)
    assert_close(leaves["hidden"].grad, 2 * expected["hidden"], tolerance)


def test_a_sum_in_another_layout_is_refused(tmp_path):
    problem = make_problem()
    with sonic_from("hub", tmp_path), pytest.raises(ValueError, match=r"contiguous \[6, 64, 64\]"):
        solve(SONIC, problem, gradient_sums=(torch.zeros(6, 64, 64).mT, None))


@pytest.mark.parametrize("known", [True, False])
def test_frozen_experts(tmp_path, known):
    problem = make_problem(sentinels=0.3)
    frozen = {name: problem.tensors[name] for name in MATRICES}
    sums = tuple(torch.zeros_like(each) for each in frozen.values())
    rest = replace(problem, tensors={name: problem.tensors[name] for name in ("hidden", "weights")})
    with sonic_from("hub", tmp_path, known):
        checked()
        result = differentiate(lambda each: apply_backend(SONIC, problem, each | frozen, gradient_sums=sums), rest)
        assert calls("weight gradient") == []
    assert_close(result, {name: value for name, value in oracle(problem).items() if name not in MATRICES})
    assert not any(total.any() for total in sums)


@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize(("wrap", "forwards"), [(lambda function: function, 1), (with_checkpoint, 2)])
def test_compiling_adds_no_forward(tmp_path, known, wrap, forwards):
    torch.compiler.reset()
    problem = make_problem(sentinels=0.3)
    compiled = torch.compile(
        wrap(lambda each: apply_backend(SONIC, problem, each)), fullgraph=True, backend="aot_eager"
    )
    with sonic_from("hub", tmp_path, known):
        checked()
        assert_close(differentiate(compiled, problem), oracle(problem))
        assert len(calls("forward")) == forwards
    assert not public._graphs


def test_the_public_path_keeps_no_graph_without_a_backward_and_survives_copied_activations(tmp_path):
    torch.compiler.reset()
    problem = make_problem()
    compiled = torch.compile(lambda each: apply_backend(SONIC, problem, each), fullgraph=True, backend="aot_eager")
    with sonic_from("hub", tmp_path, known=False):
        compiled(problem.tensors)
        assert not public._graphs
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
            assert_close(differentiate(compiled, problem), oracle(problem))


def test_a_layer_compiles_to_one_graph_with_one_opaque_node(tmp_path):
    layer = MoELayer(64, 32, moe=MoEConfig(num_experts=4), topk=TopKConfig(k=2), backend="sonicmoe").bfloat16()
    hidden, graphs = torch.randn(2, 8, 64).bfloat16(), []
    with sonic_from("hub", tmp_path):
        output, _ = torch.compile(layer, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)(hidden)
        assert torch.equal(output, layer(hidden)[0])
    assert [sum("sonicmoe" in str(node.target) for node in graph.graph.nodes) for graph in graphs] == [1]


@pytest.mark.gpu
@pytest.mark.parametrize("device", [torch.device("cuda")], ids=["cuda"])
def test_a_cuda_graph_follows_new_routings_and_adds_to_the_sums(ready):
    make, tolerance = ready
    recorded, problem = make(sentinels=0.1), make(sentinels=0.6)
    leaves = {name: tensor.requires_grad_() for name, tensor in recorded.tensors.items()}
    sums = tuple(torch.zeros_like(leaves[name]) for name in MATRICES)

    def step():
        output = apply_backend(SONIC, recorded, leaves, gradient_sums=sums)
        return output.detach(), *torch.autograd.grad(output, [leaves["hidden"], leaves["weights"]], recorded.upstream)

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        results = step()
    for name, leaf in leaves.items():
        leaf.detach().copy_(problem.tensors[name])
    recorded.ids.copy_(problem.ids)
    recorded.upstream.copy_(problem.upstream)
    for total in sums:
        total.zero_()
    graph.replay()
    graph.replay()
    actual = dict(
        zip(("output", "hidden", "weights", *MATRICES), (*results, *(each / 2 for each in sums)), strict=True)
    )
    assert_close(actual, oracle(problem), tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("device", [torch.device("cuda")], ids=["cuda"])
def test_a_real_build_takes_the_direct_path(ready):
    assert sonicmoe.choose_path(load_sonic(), torch.device("cuda", 0)) == "direct"


@pytest.mark.gpu
@pytest.mark.parametrize("device", [torch.device("cuda")], ids=["cuda"])
def test_a_real_build_through_its_public_function(ready, monkeypatch):
    make, tolerance = ready
    unknown = replace(load_sonic(), quack=None)
    monkeypatch.setattr(sonicmoe, "load_sonic", lambda: unknown)
    assert sonicmoe.choose_path(unknown, torch.device("cuda", 0)) == ("public" if unknown.from_hub else "masked")
    problem = make(tokens=90, hidden=128, width=64, experts=4, k=2, sentinels=0.5)
    assert_close(solve(SONIC, problem), oracle(problem), tolerance)
    compiled = torch.compile(lambda each: apply_backend(SONIC, problem, each), fullgraph=True)
    assert_close(differentiate(compiled, problem), oracle(problem), tolerance)
