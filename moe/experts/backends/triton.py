"""Our own fused kernels, for Ampere and later. They need only the Triton that PyTorch's CUDA build brings."""

import functools
import importlib.util

import torch
from torch import Tensor

from moe.experts.backend import Hints, Workload
from moe.experts.weights import ExpertWeights
from moe.kernels.experts.buffers import Form, Inputs
from moe.kernels.experts.operators import fused_experts


def obstacle(workload: Workload) -> str | None:
    device = workload.device
    need = "needs an NVIDIA GPU of compute capability 8.0 or later (Ampere: A100, RTX 30)"
    if device.type != "cuda" or torch.version.hip:
        return f"{need}, and this run is on {'an AMD GPU' if device.type == 'cuda' else f'the {device.type.upper()}'}."
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        return f"{need}, and {torch.cuda.get_device_name(device)} has {major}.{minor}."
    if workload.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        return f"has no kernels for {workload.dtype}."
    if not _has_triton():
        return "needs Triton, which is not installed. PyTorch's CUDA build for Linux brings it."
    return None


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def compute(hidden: Tensor, expert_ids: Tensor, weights: Tensor, experts: ExpertWeights, hints: Hints) -> Tensor:
    inputs = Inputs(hidden, weights, experts.gate_up, experts.down, experts.gate_up_bias, experts.down_bias)
    form = Form(experts.activation.name, experts.activation.limit, experts.interleaved)
    return fused_experts(inputs, expert_ids, form, hints.max_slots)
