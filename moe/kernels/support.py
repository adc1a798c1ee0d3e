"""Where Triton's kernels run, and the arithmetic of their launches. It does not import Triton."""

import functools
import importlib.util

import torch

_AMPERE = "8.0 or later (Ampere: A100, RTX 30)"
_FP8 = "8.9 or later for FP8 (H100, L40S, RTX 40)"


def triton_unsupported_reason(device: torch.device, capability: str = _AMPERE) -> str | None:
    """Why the kernels cannot run on `device`, as words that follow "it"; None if they can."""
    need = f"needs an NVIDIA GPU of compute capability {capability}"
    if device.type != "cuda" or torch.version.hip:
        return f"{need}, and this run is on {'an AMD GPU' if device.type == 'cuda' else f'the {device.type.upper()}'}."
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        return f"{need}, and {torch.cuda.get_device_name(device)} has {major}.{minor}."
    if not _has_triton():
        return "needs Triton, which is not installed. PyTorch's CUDA build for Linux brings it."
    return None


def fp8_unsupported_reason(device: torch.device) -> str | None:
    """Likewise for the FP8 kernels."""
    if reason := triton_unsupported_reason(device, _FP8):
        return reason
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < (8, 9):
        return f"needs compute capability {_FP8}, and {torch.cuda.get_device_name(device)} has {major}.{minor}."
    return None


@functools.cache
def runs_fp8(device: torch.device) -> bool:
    return fp8_unsupported_reason(device) is None


@functools.cache
def runs_triton(device: torch.device) -> bool:
    return triton_unsupported_reason(device) is None


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def cdiv(size: int, tile: int) -> int:
    """`triton.cdiv` takes microseconds on the host, which the short kernels cannot hide."""
    return -(-size // tile)
