"""A CPU stand-in for SonicMoE with its contract and its bad habits: it cannot be traced, and takes no broadcast
gradient. Like the Hub build, it leaves sentinels out, unless a test gives it a `fault`."""

import enum
from types import SimpleNamespace

import torch
import torch.nn.functional as F

from .quack.gemm_interface import calls

enums = SimpleNamespace(ActivationType=enum.Enum("ActivationType", ["SWIGLU", "GEGLU", "REGLU"]))
fault = None


class _NoBroadcastGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, output):
        return output.clone()

    @staticmethod
    def backward(ctx, grad):
        assert grad.is_contiguous()
        return grad


def moe_general_routing_inputs(
    x,
    router_scores,
    token_indices,
    expert_indices,
    w1,
    b1,
    w2,
    b2,
    E,
    stream_id,
    activation_type,
    is_inference_mode_enabled=False,
    concat_layout=False,
):
    assert not torch.compiler.is_compiling()
    assert is_inference_mode_enabled != torch.is_grad_enabled()
    assert token_indices.dtype == expert_indices.dtype == torch.int32 and (token_indices.diff() >= 0).all()
    assert expert_indices.min() >= 0 and expert_indices.max() <= E == w1.shape[2]
    assert w1.permute(2, 0, 1).is_contiguous() and w2.permute(2, 0, 1).is_contiguous() and (b1 is None) == (b2 is None)
    sentinel = expert_indices == E
    calls.append(("forward", int((~sentinel).sum())))

    output = torch.zeros(x.shape)
    for expert in range(E):
        slots = (expert_indices == expert).nonzero()[:, 0]
        pre = F.linear(x[token_indices[slots]], w1[..., expert], None if b1 is None else b1[expert])
        gate, up = pre.chunk(2, -1) if concat_layout else (pre[:, 0::2], pre[:, 1::2])
        gate = {"SWIGLU": F.silu(gate), "GEGLU": F.gelu(gate, approximate="tanh")}[activation_type.name]
        rows = F.linear(gate * up, w2[..., expert], None if b2 is None else b2[expert])
        output = output.index_add(0, token_indices[slots], rows * router_scores[slots, None])

    if fault == "everything":
        output = output * 2
    elif fault and sentinel.any():
        assert fault != "raises", "an expert id is out of range"
        if fault == "scratch":  # an unwritten row, at weight 0
            output = output + 0 * torch.empty(x.shape[1])
        if fault == "gradient" or (fault == "gradient_with_biases" and b1 is not None):
            output.register_hook(lambda grad: grad.index_fill(0, token_indices[sentinel].long(), 0))
    return _NoBroadcastGradient.apply(output.to(x.dtype)), expert_indices.bincount(minlength=E)[:E]
