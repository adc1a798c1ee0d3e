"""Every registered backend against transformers' own loop over the experts."""

import contextlib
import copy
import importlib.util
import sys
from dataclasses import dataclass, replace

import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.utils.checkpoint import checkpoint
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM
from transformers.activations import ACT2FN
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from moe.errors import UserError
from moe.experts.activations import Activation
from moe.interop import transformers as interop
from moe.registry import BACKENDS
from tests.experts.cases import LIMIT, make_problem
from tests.experts.test_backends import DOUBLES, nan_scratch
from tests.support import ROOT, assert_close

EXPERTS = 6
SIZES = {
    **{"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "num_experts_per_tok": 3},
    **{"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 50, "pad_token_id": None, "eos_token_id": 2},
}
ROUTED = {"moe_intermediate_size": 32, "n_routed_experts": EXPERTS}
GROUPED = ROUTED | {"first_k_dense_replace": 0, "n_group": 1, "topk_group": 1}
MODELS = {
    "glm4_moe": GROUPED,
    "deepseek_v3": GROUPED | {"q_lora_rank": 16, "kv_lora_rank": 16},
    "deepseek_v4": ROUTED
    | {"mlp_layer_types": ["hash_moe", "moe"], "layer_types": ["sliding_attention"] * 2}
    | {"head_dim": 64, "q_lora_rank": 16, "o_groups": 2, "o_lora_rank": 16}
    | {"num_attention_heads": 8},  # with few, the sinks' gradient is a few sums, which may all cancel
    "qwen3_moe": {"moe_intermediate_size": 32, "num_experts": EXPERTS},
    "mixtral": {"num_local_experts": EXPERTS},
    "olmoe": {"num_experts": EXPERTS},
    "gpt_oss": {"num_local_experts": EXPERTS},
}
CLAMPED = {"deepseek_v4": "clamped_swiglu", "gpt_oss": "gpt_oss_swiglu"}
ON_CPU = ["grouped_mm-cpu", "sonicmoe-package_double", "npu-fused_double"]
ON_GPU = [pytest.param(f"{name}-cuda", marks=pytest.mark.gpu) for name in BACKENDS if name not in ("reference", "npu")]
on_cpu_only = pytest.mark.parametrize("target", ON_CPU, indirect=True)


@dataclass
class Target:
    name: str
    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    tolerance: float = 1e-5

    def expect(self, activation):
        """A context that requires the refusal, if this backend lacks the activation."""
        if activation == "custom" and self.name not in ("moe_grouped_mm", "moe_npu"):
            reason = "fuses the activation"
        elif self.name == "moe_sonicmoe" and activation not in ("swiglu", "geglu"):
            reason = f"computes only swiglu and geglu, and activation={activation}"
        else:
            return contextlib.nullcontext()
        return pytest.raises(UserError, match=rf'{reason}.*\n.*"moe_grouped_mm" will run')

    def place(self, experts):
        ours = copy.deepcopy(experts).to(self.device, self.dtype)
        ours.config._experts_implementation = self.name
        return ours

    def check(self, experts, problem):
        actual = run(self.place(experts), problem.to(self.device, self.dtype))
        assert actual["output"].dtype == self.dtype
        assert_close(actual, run(experts, problem), self.tolerance)


@pytest.fixture(params=ON_CPU + ON_GPU)
def target(request, tmp_path, monkeypatch):
    name, place = request.param.split("-")
    if place == "cuda":
        yield Target(f"moe_{name}", "cuda", torch.bfloat16, 2e-2)
        return
    real = BACKENDS["sonicmoe"]  # its double also computes in fp32
    lenient = replace(
        real, unsupported_reason=lambda load: real.unsupported_reason(replace(load, dtype=torch.bfloat16))
    )
    monkeypatch.setitem(BACKENDS._parts, "sonicmoe", lenient)
    with DOUBLES.get(request.param, contextlib.nullcontext)(tmp_path):
        yield Target(f"moe_{name}")


@pytest.fixture(autouse=True)
def registered():
    interop.register()


def build(model_type, implementation="eager"):
    if model_type not in CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    config = AutoConfig.for_model(model_type, **SIZES | MODELS[model_type])
    model = AutoModelForCausalLM.from_config(config, experts_implementation=implementation)
    for layer in model.model.layers:
        if model_type in CLAMPED:
            layer.mlp.experts.limit = LIMIT
    return model


def experts_and_problem(model_type="mixtral", **settings):
    """An eager experts module with the weights of a problem, which are exact in bf16."""
    experts = build(model_type).model.layers[1].mlp.experts
    problem = make_problem(
        **{"activation": CLAMPED.get(model_type, "swiglu"), "transposed": experts.is_transposed} | settings,
        biases=("gate_up_bias", "down_bias") if experts.has_bias else (),
    )
    experts.load_state_dict({name: problem.tensors[name.replace("_proj", "")] for name in experts.state_dict()})
    return experts, problem


def run(experts, problem, call=None):
    """The output and every gradient."""
    leaves = {name: problem.tensors[name].detach().requires_grad_() for name in ("hidden", "weights")}
    output = (call or experts)(leaves["hidden"], problem.ids, leaves["weights"])
    leaves |= dict(experts.named_parameters())
    grads = torch.autograd.grad(output, list(leaves.values()), problem.upstream)
    return {"output": output.detach(), **dict(zip(leaves, grads, strict=True))}


def test_registers_every_backend_but_the_reference():
    names = interop.register()
    functions = [ALL_EXPERTS_FUNCTIONS[name] for name in names]
    assert set(names) == {f"moe_{name}" for name in BACKENDS} - {"moe_reference"}
    assert functions == [ALL_EXPERTS_FUNCTIONS[name] for name in interop.register()]


def test_says_how_to_install_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers.integrations.moe", None)
    with pytest.raises(ImportError, match="pip install 'transformers"):
        interop.register()


@on_cpu_only
@pytest.mark.parametrize("model_type", MODELS)
def test_whole_model(target, model_type):
    theirs, ours = build(model_type), build(model_type, target.name)
    for name, tensor in theirs.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.random_(EXPERTS)
        elif "hc." in name or "hc_" in name:
            # Hyper-connections that mix alike leave equal streams, and gradients that cancel to fp32's rounding.
            tensor.normal_(std=0.3)
        else:
            tensor.normal_(mean=1.0 if "norm" in name else 0.0, std=0.1)
    ours.load_state_dict(theirs.state_dict())
    tokens, upstream = torch.randint(50, (2, 19)), torch.randn(2, 19, 50)

    def results(model):
        logits = model(tokens).logits
        logits.backward(upstream)
        return {"logits": logits} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}

    with target.expect(CLAMPED.get(model_type, "swiglu")):
        assert_close(results(ours), results(theirs))


@pytest.mark.parametrize("model_type", MODELS)
def test_experts(target, model_type):
    with target.expect(CLAMPED.get(model_type, "swiglu")):
        target.check(*experts_and_problem(model_type))


@pytest.mark.parametrize(
    ("theirs", "ours"), [("gelu_pytorch_tanh", "geglu"), ("relu", "reglu"), ("gelu", "custom"), ("mish", "custom")]
)
def test_the_modules_activation_counts_and_not_the_configs(target, theirs, ours):
    experts, problem = experts_and_problem(activation="reglu" if ours == "reglu" else "swiglu")
    experts.act_fn = ACT2FN[theirs]
    with target.expect(ours):
        target.check(experts, problem)


def test_sentinels(target):
    experts, problem = experts_and_problem(sentinels=0.4)
    sentinel = problem.ids >= EXPERTS
    # Not every eager loop takes sentinels, so it gets a real expert at weight 0.
    expected = run(experts, problem, lambda hidden, ids, weights: experts(hidden, ids % EXPERTS, weights * ~sentinel))
    ours = target.place(experts)
    ours._is_expert_parallel = True
    with nan_scratch(torch.device(target.device)):
        assert_close(run(ours, problem.to(target.device, target.dtype)), expected, target.tolerance)


def test_an_expert_repeated_for_one_token(target):
    target.check(*experts_and_problem(ids=torch.randint(EXPERTS, (100, 3))))


def test_autocast(target):
    experts, problem = experts_and_problem()
    ours = target.place(experts).float()
    actual = run(ours, problem.to(target.device, torch.float32), torch.autocast(target.device, torch.bfloat16)(ours))
    assert all(each.dtype == torch.float32 for each in actual.values())
    assert torch.equal(actual["output"], actual["output"].bfloat16().float())
    assert_close(actual, run(experts, problem), 2e-2)


@on_cpu_only
def test_dtensor_weights(target):
    experts, problem = experts_and_problem()
    ours = target.place(experts)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")
        for name, tensor in ours.state_dict().items():
            setattr(ours, name, nn.Parameter(DTensor.from_local(tensor, mesh, [Shard(0)])))
        actual = run(ours, problem)
        actual |= {name: actual[name].to_local() for name in ours.state_dict()}
    finally:
        dist.destroy_process_group()
    assert_close(actual, run(experts, problem))


@on_cpu_only
def test_experts_without_a_gate(target):
    experts, problem = experts_and_problem()
    experts._parameters["up_proj"] = nn.Parameter(experts._parameters.pop("gate_up_proj")[:, :32].detach().clone())
    experts.has_gate = False

    def dense(hidden, ids, weights):
        inner = F.silu(torch.einsum("th,tkih->tki", hidden, experts.up_proj[ids]))
        return torch.einsum("tk,tki,tkhi->th", weights, inner, experts.down_proj[ids])

    with target.expect("custom"):
        assert_close(run(target.place(experts), problem), run(experts, problem, dense))


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("scale", torch.ones(()))

    def forward(self, gate):
        return self.function(self, gate)


@pytest.mark.parametrize(
    ("model_type", "changes", "expected"),
    [
        ("mixtral", {}, Activation("swiglu")),
        ("mixtral", {"limit": 3.0}, Activation("swiglu")),  # which it never reads
        ("mixtral", {"act_fn": ACT2FN["gelu_new"]}, Activation("geglu")),
        ("mixtral", {"is_concatenated": False}, None),
        ("mixtral", {"act_fn": Applies(lambda self, x: F.silu(x).clamp(max=1e5))}, None),
        ("mixtral", {"act_fn": Applies(lambda self, x: F.silu(x) * self.scale)}, None),
        ("mixtral", {"act_fn": Applies(lambda self, x: x * x.detach().sigmoid())}, None),
        ("mixtral", {"act_fn": nn.Sequential(nn.SiLU(), nn.Dropout(0.01))}, None),
        ("deepseek_v4", {"limit": 3000}, Activation("clamped_swiglu", 3000.0)),
        ("deepseek_v4", {"act_fn": nn.ReLU()}, None),
        ("gpt_oss", {}, Activation("gpt_oss_swiglu", LIMIT)),
        ("gpt_oss", {"alpha": 1.7}, None),
    ],
)
def test_recognising_an_activation(model_type, changes, expected):
    experts, _ = experts_and_problem(model_type)
    interop._recognise(interop._outline(experts), 32)  # the answer for the unchanged module must not stick
    for name, value in changes.items():
        setattr(experts, name, value)
    assert interop._recognise(interop._outline(experts), 32) == (expected or Activation("custom"))


@pytest.mark.parametrize("target", ["npu-fused_double"], indirect=True)
def test_probes_once_and_leaves_checkpointing_alone(target):
    experts, problem = experts_and_problem()
    ours = target.place(experts)
    interop._recognise.cache_clear()
    actual = run(ours, problem, lambda *inputs: checkpoint(ours, *inputs, use_reentrant=False))
    assert_close(actual, run(experts, problem))
    target.check(experts, problem)
    assert interop._recognise.cache_info().misses == 1


@pytest.mark.parametrize("target", ["sonicmoe-package_double", *ON_GPU], indirect=True)
def test_probes_once_under_peft(target):
    experts, problem = experts_and_problem()
    lora = peft.LoraConfig(
        r=2, target_modules=[], target_parameters=["gate_up_proj", "down_proj"], init_lora_weights=False
    )
    theirs = peft.inject_adapter_in_model(lora, nn.Sequential(experts))[0]
    ours = copy.deepcopy(theirs).to(target.device, target.dtype)
    ours.get_base_layer().config._experts_implementation = target.name
    placed = problem.to(target.device, target.dtype)
    interop._recognise.cache_clear()
    outputs = [ours(placed.tensors["hidden"], placed.ids, placed.tensors["weights"]) for _ in range(3)]
    assert_close(
        outputs[-1], theirs(problem.tensors["hidden"], problem.ids, problem.tensors["weights"]), target.tolerance
    )
    assert interop._recognise.cache_info().misses == (target.name != "moe_grouped_mm")


@pytest.mark.parametrize("target", ON_CPU[:2], indirect=True)
@pytest.mark.skipif(torch.__version__ < "2.13", reason="older compilers break the graph at the activation's check")
def test_compiles_as_one_graph_that_follows_the_module(target):
    torch.compiler.reset()
    compiled = torch.compile(lambda module, *inputs: module(*inputs), fullgraph=True, backend="aot_eager")
    for activation, stance in [("silu", "default"), ("silu", "fail_on_recompile"), ("gelu_pytorch_tanh", "default")]:
        experts, problem = experts_and_problem()
        experts.act_fn = ACT2FN[activation]
        ours = target.place(experts)
        with torch.compiler.set_stance(stance):
            actual = run(ours, problem, lambda *inputs, ours=ours: compiled(ours, *inputs))
        assert_close(actual, run(experts, problem))


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("has_post_expert_norm", True, "norm after each expert"),
        ("act_fn", nn.PReLU(), "also have act_fn.weight"),
        ("down_proj_scale", nn.Parameter(torch.ones(1)), "also have down_proj_scale"),
        ("down_proj", nn.Parameter(torch.zeros(EXPERTS, 64, 32, dtype=torch.float8_e4m3fn)), "unquantised"),
        ("num_experts", 2 * EXPERTS, r"shape \(12, 64, 64\), and has \(6, 64, 64\)"),
    ],
)
def test_refuses_what_no_backend_computes(name, value, reason):
    experts, problem = experts_and_problem()
    setattr(experts, name, value)
    for implementation in interop.register():
        experts.config._experts_implementation = implementation
        with pytest.raises(UserError, match=f"cannot run MixtralExperts: .*{reason}"):
            run(experts, problem)


@pytest.mark.parametrize("backend", [name for name in BACKENDS if name not in ("reference", "grouped_mm")])
def test_refuses_the_wrong_device(backend):
    with pytest.raises(UserError, match=r'it needs an .*\n.*"moe_grouped_mm" will run'):
        Target(f"moe_{backend}").check(*experts_and_problem())


def test_the_benchmark_runs(capsys):
    spec = importlib.util.spec_from_file_location("benchmark", ROOT / "scripts" / "benchmark_transformers.py")
    spec.loader.exec_module(benchmark := importlib.util.module_from_spec(spec))
    assert benchmark.main(["moe_grouped_mm", "moe_npu", "--device", "cpu", "--tiny"]) == 0
    table = capsys.readouterr().out
    assert table.count("| `moe_grouped_mm` |") == 2 and table.count("| `moe_npu` | refused") == 2
