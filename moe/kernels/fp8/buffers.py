"""The layouts of cast tensors."""

from dataclasses import dataclass

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn


@dataclass(frozen=True)
class Scaled:
    """Stands for the bf16 tensor `values * scales[..., None]`. Both are contiguous."""

    values: Tensor  # [..., rows, width], E4M3
    scales: Tensor  # [..., rows], fp32

    @staticmethod
    def empty_like(tensor: Tensor) -> "Scaled":
        shape = tensor.shape
        return Scaled(tensor.new_empty(shape, dtype=E4M3), tensor.new_empty(shape[:-1], dtype=torch.float32))

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def new_empty(self, *shape: int) -> Tensor:
        return self.values.new_empty(shape, dtype=torch.bfloat16)


def values_of(operand: Tensor | Scaled) -> Tensor:
    return operand.values if isinstance(operand, Scaled) else operand


def scales_of(operand: Tensor | Scaled) -> Tensor | None:
    return operand.scales if isinstance(operand, Scaled) else None


def empty_casts(weight: Tensor) -> Tensor:
    """Room for the cast of a weight [..., out, in] and for that of its transpose, which the input's gradient needs.

    They are packed as bytes, so that an operator takes them as one argument.
    """
    return weight.new_empty(sum(_sizes(weight)), dtype=torch.uint8)


def unpack(casts: Tensor, weight: Tensor, transposed: bool) -> Scaled:
    parts, shape = casts.split(_sizes(weight)), (weight.mT if transposed else weight).shape
    return Scaled(parts[2 + transposed].view(E4M3).view(shape), parts[transposed].view(torch.float32).view(shape[:-1]))


def _sizes(weight: Tensor) -> list[int]:
    """The scales come first, where they are aligned whatever the shape."""
    count, (outputs, inputs) = weight.numel(), weight.shape[-2:]
    return [4 * count // inputs, 4 * count // outputs, count, count]
