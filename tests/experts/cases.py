"""Random problems for the experts, and an oracle that shares no code with the backends."""

import math
from dataclasses import dataclass, replace

import torch

from moe.experts.activations import Activation
from moe.experts.backend import Hints, run_experts
from moe.experts.weights import ExpertWeights
from moe.kernels.experts.buffers import Factors

LIMIT = 1.03  # low enough to clamp many values, and off the grid of `exact` problems


@dataclass
class Problem:
    tensors: dict  # hidden, weights, gate_up, down and any biases. With any factors, the matrices and biases are frozen
    ids: torch.Tensor
    upstream: torch.Tensor
    activation: str = "swiglu"
    interleaved: bool = False
    transposed: bool = False
    fp8: bool = False

    def to(self, device, dtype):
        tensors = {
            name: tensor.to(device, torch.float32 if name == "weights" and dtype != torch.float64 else dtype)
            for name, tensor in self.tensors.items()
        }
        return replace(self, tensors=tensors, ids=self.ids.to(device), upstream=self.upstream.to(device, dtype))


def make_problem(
    tokens=100, hidden=64, width=32, experts=6, k=3, sentinels=0.0, biases=(), ids=None, device="cpu", rank=0, **layout
):
    """Every value is exact in bf16, so that the oracle and a bf16 backend get the same problem."""
    # At a kink, rounding the pre-activation would flip the derivative. On a coarse grid it is exact in bf16.
    exact = layout.get("activation", "swiglu") not in ("swiglu", "geglu")

    def draw(*shape, std=1.0):
        values = torch.randn(*shape, device=device) * std
        step = 1.0 if std == 1 else 1 / 16
        return (values / step).round() * step if exact else values.bfloat16().float()

    if ids is None:
        ids = torch.rand(tokens, experts, device=device).argsort(-1)[:, :k]
        ids = torch.where(torch.rand(ids.shape, device=device) < sentinels, experts + ids, ids)
    tensors = {
        "hidden": draw(len(ids), hidden),
        "weights": torch.rand(ids.shape, device=device) + 0.1,
        "gate_up": draw(experts, 2 * width, hidden, std=max(hidden, 2) ** -0.5),
        "down": draw(experts, hidden, width, std=max(width, 2) ** -0.5),
    }
    tensors |= {name: draw(*tensors[name.removesuffix("_bias")].shape[:2], std=0.5) for name in biases}
    for name in ("gate_up", "down") if rank else ():
        _, outputs, inputs = tensors[name].shape
        tensors[f"{name}_a"] = draw(experts, rank, inputs, std=max(inputs, 2) ** -0.5)
        tensors[f"{name}_b"] = draw(experts, outputs, rank, std=max(rank, 2) ** -0.5)
    if layout.get("transposed"):
        tensors |= {name: tensors[name].mT.contiguous() for name in ("gate_up", "down")}
    return Problem(tensors, ids, draw(len(ids), hidden), **layout)


def apply_backend(backend, problem, tensors, **options):
    matrices = {name: tensor for name, tensor in tensors.items() if name not in ("hidden", "weights", *Factors._fields)}
    limit = LIMIT if problem.activation in ("clamped_swiglu", "gpt_oss_swiglu") else None
    experts = ExpertWeights(
        **matrices,
        activation=Activation(problem.activation, limit),
        interleaved=problem.interleaved,
        transposed=problem.transposed,
        factors=Factors._make(tensors[name] for name in Factors._fields) if "down_a" in tensors else None,
        fp8=problem.fp8,
    )
    return run_experts(backend.function, tensors["hidden"], problem.ids, tensors["weights"], experts, Hints(**options))


def differentiate(function, problem):
    """The output of `function(tensors)`, and every gradient."""
    trained = ("hidden", "weights", *Factors._fields) if "down_a" in problem.tensors else problem.tensors
    leaves = {name: problem.tensors[name].detach().requires_grad_() for name in trained}
    output = function(problem.tensors | leaves)
    grads = torch.autograd.grad(output, list(leaves.values()), problem.upstream.to(output.dtype))
    return {"output": output.detach(), **dict(zip(leaves, grads, strict=True))}


def solve(backend, problem, **options):
    return differentiate(lambda tensors: apply_backend(backend, problem, tensors, **options), problem)


def oracle(problem):
    """Every expert on every token, in fp64, then a dense mix."""
    problem = problem.to(problem.ids.device, torch.float64)

    def dense(t):
        gate_up, down = (t[name].mT if problem.transposed else t[name] for name in ("gate_up", "down"))
        if "down_a" in t:
            gate_up, down = gate_up + t["gate_up_b"] @ t["gate_up_a"], down + t["down_b"] @ t["down_a"]
        pre = torch.einsum("th,eih->tei", t["hidden"], gate_up) + t.get("gate_up_bias", 0)
        half = pre.shape[-1] // 2
        gate, up = (pre[..., 0::2], pre[..., 1::2]) if problem.interleaved else (pre[..., :half], pre[..., half:])
        each = torch.einsum("tei,ehi->teh", _activate(problem.activation, gate, up), down) + t.get("down_bias", 0)
        chosen = problem.ids[..., None] == torch.arange(len(down), device=pre.device)
        return torch.einsum("tk,tke,teh->th", t["weights"], chosen.double(), each)

    return differentiate(dense, problem)


def _activate(name, gate, up):
    if name == "geglu":
        return gate * (1 + torch.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3))) / 2 * up
    if name == "reglu":
        return gate * (gate > 0) * up
    if name != "swiglu":
        gate, up = torch.where(gate > LIMIT, LIMIT, gate), torch.where(up.abs() > LIMIT, LIMIT * up.sign(), up)
    if name == "gpt_oss_swiglu":
        return gate / (1 + torch.exp(-1.702 * gate)) * (up + 1)
    return gate / (1 + torch.exp(-gate)) * up
