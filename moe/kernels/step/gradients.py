"""Two passes over contiguous gradients that mix bf16 with fp32, which PyTorch does at half the memory's speed."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe.kernels.support import cdiv

_BLOCK = 2048


def add_to(total: Tensor, grad: Tensor) -> None:
    with torch.cuda.device_of(total):
        _add[(cdiv(total.numel(), _BLOCK),)](total, grad, total.numel(), _BLOCK)


def scale_by(grad: Tensor, factor: Tensor) -> Tensor:
    """In place."""
    with torch.cuda.device_of(grad):
        _scale[(cdiv(grad.numel(), _BLOCK),)](grad, factor, grad.numel(), _BLOCK)
    torch.autograd.graph.increment_version(grad)  # so that a second backward pass is refused, and does not scale twice
    return grad


@triton.jit
def _add(totals: tl.tensor, grads: tl.tensor, size: int, BLOCK: tl.constexpr) -> None:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = places < size
    tl.store(totals + places, tl.load(totals + places, inside) + tl.load(grads + places, inside).to(tl.float32), inside)


@triton.jit(do_not_specialize_on_alignment=["factor"])
def _scale(grads: tl.tensor, factor: tl.tensor, size: int, BLOCK: tl.constexpr) -> None:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(grads + places, tl.load(grads + places, places < size).to(tl.float32) * tl.load(factor), places < size)
