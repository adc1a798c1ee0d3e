"""Loading SonicMoE, and refusing what it cannot do. test_backends.py checks what it computes."""

import importlib.util
import sys
from dataclasses import replace

import pytest
import torch

from moe import MoEConfig, MoELayer, TopKConfig
from moe.errors import UserError
from moe.experts.activations import Activation
from moe.experts.backend import Workload, choose_backend
from moe.experts.sonicmoe import backend as sonicmoe
from moe.experts.sonicmoe import loading as sonic_kernel
from moe.registry import BACKENDS
from tests.experts.cases import make_problem, oracle, solve
from tests.experts.sonic_sources import sonic_from
from tests.support import assert_close

WORKLOAD = Workload(torch.device("cpu"), torch.bfloat16, Activation(), 64, 32)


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
        assert words in refusal()


def test_the_hub_kernel_loads_once_at_the_pinned_version(tmp_path, monkeypatch):
    import kernels

    calls, get_kernel = [], kernels.get_kernel
    monkeypatch.setattr(kernels, "get_kernel", lambda *a, **k: calls.append((a, k)) or get_kernel(*a, **k))
    layer = MoELayer(64, 32, moe=MoEConfig(num_experts=4), topk=TopKConfig(k=2), backend="sonicmoe").bfloat16()
    with sonic_from("hub", tmp_path):
        for _ in range(3):
            layer(torch.randn(5, 64).bfloat16())
    assert calls == [(("kernels-community/sonic-moe",), {"version": 4})]


def test_sentinels_cost_the_package_no_matrix_work(tmp_path):
    problem = make_problem(sentinels=0.7)
    with sonic_from("package", tmp_path):
        solve(BACKENDS["sonicmoe"], problem)
        assert sys.modules["sonicmoe"].rows_computed == [int((problem.ids < 6).sum())]


def test_a_layer_compiles_to_one_graph_with_one_opaque_node(tmp_path):
    layer = MoELayer(64, 32, moe=MoEConfig(num_experts=4), topk=TopKConfig(k=2), backend="sonicmoe").bfloat16()
    hidden, graphs = torch.randn(2, 8, 64).bfloat16(), []
    with sonic_from("hub", tmp_path):
        output, _ = torch.compile(layer, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)(hidden)
        assert torch.equal(output, layer(hidden)[0])
    assert [sum("sonicmoe" in str(node.target) for node in graph.graph.nodes) for graph in graphs] == [1]


@pytest.mark.gpu
def test_the_real_kernel_through_the_path_for_unknown_builds(monkeypatch):
    if reason := sonicmoe.unsupported_reason(replace(WORKLOAD, device=torch.device("cuda"))):
        pytest.skip(reason)
    unknown = replace(sonic_kernel.load_sonic(), skips_orphans=False)
    monkeypatch.setattr(sonicmoe, "load_sonic", lambda: unknown)
    problem = make_problem(sentinels=0.5).to("cuda", torch.bfloat16)
    assert_close(solve(BACKENDS["sonicmoe"], problem), oracle(problem), 2e-2)
