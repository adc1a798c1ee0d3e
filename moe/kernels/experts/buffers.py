"""The shapes and layouts of the operators' tensors, shared by the kernels and by the fakes that tracing uses."""

from typing import NamedTuple

import torch
from torch import Tensor

TILE_ROWS = 128  # a tile never spans two experts

GradientSums = tuple[Tensor | None, Tensor | None]  # of `gate_up` and `down`: contiguous, of their dtype or fp32


class Inputs(NamedTuple):
    """What takes a gradient. All but `weights` have one dtype."""

    hidden: Tensor  # [T, H]
    weights: Tensor  # [T, K], fp32
    gate_up: Tensor  # [E, 2I, H]
    down: Tensor  # [E, H, I]
    gate_up_bias: Tensor | None = None  # [E, 2I]
    down_bias: Tensor | None = None  # [E, H]


class Factors(NamedTuple):
    """LoRA's, of rank r: the experts compute with `gate_up + gate_up_b @ gate_up_a` and `down + down_b @ down_a`."""

    gate_up_a: Tensor  # [E, r, H]
    gate_up_b: Tensor  # [E, 2I, r]
    down_a: Tensor  # [E, r, I]
    down_b: Tensor  # [E, H, r]


class Form(NamedTuple):
    activation: str
    limit: float | None = None  # where it clamps, if it does
    interleaved: bool = False  # gate and up outputs alternate; otherwise all the gate outputs come first


class Casting(NamedTuple):
    fp8: bool = False  # whether the products cast their operands
    gate_up_casts: Tensor | None = None  # as `KeptCasts` makes them; without them, each pass casts the matrix
    down_casts: Tensor | None = None


NO_CASTING = Casting()


class Schedule(NamedTuple):
    """Where each slot goes. All int32. An expert's rows are one run, in token order, and sentinels come last."""

    slots: Tensor  # [R]: the flat slot in each row
    tokens: Tensor  # [R]: the token in each row
    rows: Tensor  # [T, K]: the row of each slot, or -1 at sentinels
    tiles: Tensor  # [most tiles, 4]: each tile's expert, and that expert's first row, row count and first tile
    runs: Tensor  # [E, 4]: the same of each expert, by falling row count. The weights' gradients rely on that order
    totals: Tensor  # [2]: the tiles and the rows in use


def empty_schedule(expert_ids: Tensor, num_experts: int, max_slots: int | None) -> Schedule:
    num_slots = expert_ids.numel()
    num_rows = num_slots if max_slots is None else torch.sym_min(num_slots, max_slots)
    shapes = (
        (num_rows,),
        (num_rows,),
        expert_ids.shape,
        (num_rows // TILE_ROWS + num_experts, 4),
        (num_experts, 4),
        (2,),
    )
    return Schedule(*(expert_ids.new_empty(shape, dtype=torch.int32) for shape in shapes))


def is_transposed(tensor: Tensor) -> bool:
    """Whether this is [E, out, in] stored as [E, in, out]."""
    return tensor.ndim == 3 and not tensor.is_contiguous() and tensor.mT.is_contiguous()


def dense(tensor: Tensor) -> Tensor:
    """In a layout that the kernels read."""
    return tensor if is_transposed(tensor) else tensor.contiguous()


def empty_gradient(tensor: Tensor) -> Tensor:
    """Transposed if `tensor` is, so that autograd need not copy it."""
    return tensor.new_empty(tensor.mT.shape).mT if is_transposed(tensor) else tensor.new_empty(tensor.shape)
