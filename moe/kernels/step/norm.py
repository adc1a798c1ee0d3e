"""The RMS norm, with a backward pass that reads its tensors once. PyTorch's reads them again for the weight."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

_WARPS = 3072  # as many as an H100 runs at once. Each program leaves one row of the weight's gradient.


class FusedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.eps = eps
        ctx.save_for_backward(hidden, weight)
        return F.rms_norm(hidden, weight.shape, weight, eps)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        hidden, weight = (each.contiguous() for each in ctx.saved_tensors)
        width, count = len(weight), hidden.numel() // len(weight)
        columns = 1 << (width - 1).bit_length()
        warps = min(max(columns // 512, 1), 16)
        result = torch.empty_like(hidden)
        parts = hidden.new_empty(min(count, _WARPS // warps), width, dtype=torch.float32)
        with torch.cuda.device_of(hidden):
            _back_through_norm[(len(parts),)](
                result, parts, grad.contiguous(), hidden, weight, count, ctx.eps, width, columns, num_warps=warps
            )
        return result, parts.sum(0).to(weight.dtype), None


@triton.jit(do_not_specialize=["count"])
def _back_through_norm(
    result: tl.tensor,
    parts: tl.tensor,
    grads: tl.tensor,
    hidden: tl.tensor,
    weights: tl.tensor,
    count: int,
    eps: float,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    columns = tl.arange(0, COLUMNS)
    exists = columns < WIDTH
    weight, total = tl.load(weights + columns, exists, other=0.0).to(tl.float32), tl.zeros((COLUMNS,), tl.float32)
    for row in range(tl.program_id(0), count, tl.num_programs(0)):
        places = tl.cast(row, tl.int64) * WIDTH + columns
        values = tl.load(hidden + places, exists, other=0.0).to(tl.float32)
        grad = tl.load(grads + places, exists, other=0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(values * values) * (1 / WIDTH) + eps)
        normed = values * scale
        total += grad * normed
        along = tl.sum(grad * weight * normed) * (1 / WIDTH)
        tl.store(result + places, scale * (grad * weight - along * normed), exists)
    tl.store(parts + tl.program_id(0) * WIDTH + columns, total, exists)
