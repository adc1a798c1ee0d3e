"""FP8 products in plain fp32 arithmetic, on any device. They round where the kernels do, and share no code with them.

An expert's product, and both its gradients, are computed from operands that are rounded to E4M3.
"""

from typing import Any

import torch
from torch import Tensor


def rounded(values: Tensor) -> Tensor:
    """In fp32: each row as E4M3 holds it, at the least power-of-two scale at which it fits. NaN if it is not finite."""
    cast, scales = _cast(values)
    return cast * scales


def product(rows: Tensor, weight: Tensor) -> Tensor:
    """[R, in] by [out, in] -> fp32 [R, out]"""
    return rounded(rows) @ rounded(weight).T


def outer_products(tokens: Tensor, rows: Tensor) -> Tensor:
    """[R, M] and [R, N] -> their sum, fp32 [M, N]. It has one scale, and the tokens bear each row's share of that."""
    (left, left_scales), (right, right_scales) = _cast(tokens), _cast(rows)
    scales = left_scales * right_scales
    largest = torch.cat([scales, scales.new_full((1, 1), 2**-126)]).max()
    return _as_e4m3(left * (scales / largest)).T @ right * largest


def project_up(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """As `F.linear`."""
    sums = _Up.apply(rows, weight)
    return (sums if bias is None else sums + bias).to(weight.dtype)


def project_down(rows: Tensor, weight: Tensor, bias: Tensor | None, routing_weights: Tensor) -> Tensor:
    """As `F.linear`, times `routing_weights` [R, 1], from fp32 rows and in fp32."""
    weighted = _Down.apply(rows, weight, routing_weights)
    return weighted if bias is None else weighted + bias * routing_weights


class _Up(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return product(rows, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        rows, weight = ctx.saved_tensors
        return product(grad, weight.T).to(weight.dtype), outer_products(rows, grad).T


class _Down(torch.autograd.Function):
    """The kernels cast a token's gradient once for all its experts, and so weigh it only after the product."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, routing_weights: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight, routing_weights)
        return product(rows.to(weight.dtype), weight).to(weight.dtype) * routing_weights

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rows, weight, routing_weights = ctx.saved_tensors
        by_row, weighted = product(grad, weight.T).to(weight.dtype), (rows * routing_weights).to(weight.dtype)
        return by_row * routing_weights, outer_products(grad, weighted), (by_row * rows).sum(1, keepdim=True)


def _cast(values: Tensor) -> tuple[Tensor, Tensor]:
    """Its E4M3 values, and each row's scale, both in fp32."""
    values = values.float()
    largest = values.abs().amax(-1, keepdim=True)
    top = _power_of_two_below(largest)
    scales = (top / torch.where(largest > 1.75 * top, 128, 256)).clamp(min=2**-100)  # E4M3 ends at 1.75 * 256
    return _as_e4m3(values / scales), scales


def _as_e4m3(values: Tensor) -> Tensor:
    step = _power_of_two_below(values).clamp(min=1 / 64) / 8  # three bits of mantissa, and subnormals below 1 / 64
    return (values / step).round() * step


def _power_of_two_below(values: Tensor) -> Tensor:
    """Of their magnitudes, by keeping only the exponent's bits."""
    return (values.view(torch.int32) & 0x7F800000).view(torch.float32)
