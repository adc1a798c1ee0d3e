"""Where Triton's kernels run, and the arithmetic of their launches. It does not import Triton."""

import functools
import importlib.util

import torch


def triton_unsupported_reason(device: torch.device) -> str | None:
    """Why the kernels cannot run on `device`, as words that follow "it"; None if they can."""
    return _unsupported_reason(device, (8, 0), "(Ampere: A100, RTX 30)")


def fp8_unsupported_reason(device: torch.device) -> str | None:
    """Likewise for the FP8 kernels."""
    return _unsupported_reason(device, (8, 9), "for FP8 (H100, L40S, RTX 40)")


def _unsupported_reason(device: torch.device, least: tuple[int, int], detail: str) -> str | None:
    need = f"needs an NVIDIA GPU of compute capability {least[0]}.{least[1]} or later {detail}"
    if device.type != "cuda" or torch.version.hip:
        return f"{need}, and this run is on {'an AMD GPU' if device.type == 'cuda' else f'the {device.type.upper()}'}."
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < least:
        return f"{need}, and {torch.cuda.get_device_name(device)} has {major}.{minor}."
    if not _has_triton():
        return "needs Triton, which is not installed. PyTorch's CUDA build for Linux brings it."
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
