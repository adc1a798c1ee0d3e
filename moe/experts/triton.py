"""Our own fused kernels, for Ampere and later. They need only the Triton that PyTorch's CUDA build brings."""

import torch
from torch import Tensor

from moe.experts.backend import Hints, Workload
from moe.experts.weights import ExpertWeights
from moe.kernels.experts.adapted_operators import adapted_experts
from moe.kernels.experts.buffers import Casting, Form, Inputs
from moe.kernels.experts.operators import fused_experts
from moe.kernels.support import fp8_unsupported_reason, triton_unsupported_reason
from moe.registry import register_backend


def unsupported_reason(workload: Workload) -> str | None:
    if workload.fp8 and workload.dtype != torch.bfloat16:
        return f"casts to FP8 from bf16, and not from {workload.dtype}."
    if workload.fp8:
        return fp8_unsupported_reason(workload.device)
    if workload.device.type == "cuda" and workload.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        return f"has no kernels for {workload.dtype}."
    return triton_unsupported_reason(workload.device)


@register_backend("triton", unsupported_reason=unsupported_reason, capturable=True, fused=True, adapters=True, fp8=True)
def compute(hidden: Tensor, expert_ids: Tensor, weights: Tensor, experts: ExpertWeights, hints: Hints) -> Tensor:
    inputs = Inputs(hidden, weights, experts.gate_up, experts.down, experts.gate_up_bias, experts.down_bias)
    form = Form(experts.activation.name, experts.activation.limit, experts.interleaved)
    if experts.factors is not None:
        return adapted_experts(inputs, experts.factors, expert_ids, form, hints.max_slots)
    casting = Casting(experts.fp8, *hints.casts)
    return fused_experts(inputs, expert_ids, form, hints.max_slots, hints.gradient_sums, casting)
