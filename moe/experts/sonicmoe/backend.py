"""SonicMoE's fused kernels, for Hopper and later."""

import torch
from torch import Tensor

from moe.errors import UserError
from moe.experts.backend import Hints, Workload
from moe.experts.sonicmoe.loading import SonicUnavailable, load_sonic
from moe.experts.sonicmoe.paths import PATHS, choose_path
from moe.experts.weights import ExpertWeights
from moe.registry import register_backend

# Its enum also lists REGLU, but its kernels assert against it.
_ACTIVATIONS = ("swiglu", "geglu")


def unsupported_reason(workload: Workload) -> str | None:
    if (reason := _unsupported_device_reason(workload.device)) is not None:
        return reason
    if workload.activation.name not in _ACTIVATIONS:
        return f"computes only {' and '.join(_ACTIVATIONS)}, and moe.activation={workload.activation.name}."
    if workload.dtype != torch.bfloat16:
        return f"computes in bf16, not in {workload.dtype}. Set trainer.precision=bf16."
    if workload.hidden % 8 or workload.width % 8:
        return f"needs multiples of 8 for model.hidden={workload.hidden} and model.expert_width={workload.width}."
    device = workload.device
    if device == torch.device("cuda"):  # a tensor will name its index, and the check is not to run twice
        device = torch.device("cuda", torch.cuda.current_device())
    try:
        choose_path(load_sonic(), device)
    except SonicUnavailable as error:
        return str(error)
    return None


def _unsupported_device_reason(device: torch.device) -> str | None:
    need = "needs an NVIDIA GPU of compute capability 9.0 or later (Hopper: H100, H200)"
    if device.type != "cuda" or torch.version.hip:
        return f"{need}, and this run is on {'an AMD GPU' if device.type == 'cuda' else f'the {device.type.upper()}'}."
    major, minor = torch.cuda.get_device_capability(device)
    return None if major >= 9 else f"{need}, and {torch.cuda.get_device_name(device)} has {major}.{minor}."


@register_backend("sonicmoe", unsupported_reason=unsupported_reason, capturable=True, fused=True)
def compute(hidden: Tensor, expert_ids: Tensor, weights: Tensor, experts: ExpertWeights, hints: Hints) -> Tensor:
    return PATHS[_path(hidden.device)](hidden, expert_ids, weights, experts, hints)


@torch.compiler.assume_constant_result
def _path(device: torch.device) -> str:
    try:
        return choose_path(load_sonic(), device)
    except SonicUnavailable as error:
        raise UserError(f"backend=sonicmoe cannot run: it {error}") from error
