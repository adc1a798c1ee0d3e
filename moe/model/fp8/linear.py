"""A linear layer whose product, and whose input's gradient, are computed in FP8."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from moe.experts.backend import compute_dtype
from moe.experts.fp8 import emulation
from moe.kernels.fp8.operators import fp8_product
from moe.kernels.policy import FUSED


class Fp8Linear(nn.Linear):
    fp8, kernels = True, FUSED
    matrices: Mapping[str, int] = MappingProxyType({"weight": 1})
    casts: tuple[Tensor | None] = (None,)  # `KeptCasts` sets it for the length of a step

    def __init__(self, linear: nn.Linear) -> None:
        """Takes over the weight of a layer that has no bias."""
        super().__init__(linear.in_features, linear.out_features, bias=False, device="meta")
        self.weight = linear.weight

    def forward(self, hidden: Tensor) -> Tensor:
        dtype = compute_dtype(hidden)
        rows, weight = hidden.reshape(-1, self.in_features).to(dtype), self.weight.to(dtype)
        with torch.autocast(hidden.device.type, enabled=False):
            output = _Product.apply(rows, weight, *self.casts, self.kernels.fp8(rows))
        return output.view(*hidden.shape[:-1], self.out_features)


class _Product(torch.autograd.Function):
    """It keeps no cast of its own for backward, which under FSDP2 would outlive the gathered weight."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, casts: Tensor | None, fused: bool) -> Tensor:
        ctx.fused = fused
        ctx.save_for_backward(rows, weight, casts)
        return _multiply(rows, weight, casts, fused, transposed=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, casts = ctx.saved_tensors
        grad_rows = _multiply(grad, weight, casts, ctx.fused, transposed=True) if ctx.needs_input_grad[0] else None
        return grad_rows, grad.T @ rows if ctx.needs_input_grad[1] else None, None, None


def _multiply(rows: Tensor, weight: Tensor, casts: Tensor | None, fused: bool, transposed: bool) -> Tensor:
    if fused:
        return fp8_product(rows, weight, casts, transposed)
    return emulation.product(rows, weight.T if transposed else weight).to(rows.dtype)
