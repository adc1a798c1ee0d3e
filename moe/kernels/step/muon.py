"""Muon's two passes over a weight, and the symmetric products of its iteration."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe.kernels.experts.buffers import dense, is_transposed
from moe.kernels.support import cdiv

_BLOCK = 1024
_TILE, _DEPTH, _WARPS, _STAGES = 128, 64, 4, 3


def fill_direction(direction: Tensor, momentum: Tensor, grad: Tensor, divisor: Tensor | None, beta: float) -> None:
    """Moves the fp32 `momentum` towards `grad / divisor`, and writes Nesterov's direction. All are contiguous."""
    with torch.cuda.device_of(grad):
        _direction[(cdiv(grad.numel(), _BLOCK),)](direction, momentum, grad, divisor, grad.numel(), 1.0 - beta, _BLOCK)


def descend(weight: Tensor, copy: Tensor, update: Tensor, skip: Tensor | None, step_size: float, decay: float) -> None:
    """Unless `skip`: decays the fp32 `weight`, takes the step, and rounds the result into `copy`."""
    with torch.cuda.device_of(weight):
        _descend[(cdiv(weight.numel(), _BLOCK),)](
            weight, copy, update.contiguous(), skip, weight.numel(), float(step_size), float(decay), _BLOCK
        )


def symmetric_product(matrices: Tensor, polynomial: tuple[float, float, float] | None = None) -> Tensor:
    """X [M, N, D] -> X X' [M, N, N]. With a `polynomial` (a, b, c) and a symmetric X: a + b X + c X X.

    Only the tiles on and below the diagonal are computed, which is little more than half of the work.
    """
    (count, size, depth), transposed = matrices.shape, is_transposed(matrices)
    result, tiles = matrices.new_empty(count, size, size), cdiv(size, _TILE)
    if result.numel():
        with torch.cuda.device_of(matrices):
            _symmetric_product[(count * tiles * (tiles + 1) // 2,)](
                result, dense(matrices), size, depth, *(polynomial or (0.0, 0.0, 1.0)),
                transposed, polynomial is not None, _TILE, _DEPTH, num_warps=_WARPS, num_stages=_STAGES,
            )  # fmt: skip
    return result


@triton.jit
def _direction(
    directions: tl.tensor,
    momenta: tl.tensor,
    grads: tl.tensor,
    divisor: tl.tensor,
    size: int,
    share: float,
    BLOCK: tl.constexpr,
) -> None:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = places < size
    grad = tl.load(grads + places, inside, other=0.0).to(tl.float32) / tl.load(divisor)
    momentum = tl.load(momenta + places, inside, other=0.0)
    momentum += share * (grad - momentum)
    tl.store(momenta + places, momentum, inside)
    tl.store(directions + places, momentum + share * (grad - momentum), inside)


@triton.jit
def _descend(
    weights: tl.tensor,
    copies: tl.tensor,
    updates: tl.tensor,
    skip: tl.tensor,
    size: int,
    step_size: float,
    decay: float,
    BLOCK: tl.constexpr,
) -> None:
    if tl.load(skip) == 0:
        places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        inside = places < size
        weight = tl.load(weights + places, inside, other=0.0)
        weight -= decay * weight + step_size * tl.load(updates + places, inside, other=0.0).to(tl.float32)
        tl.store(weights + places, weight, inside)
        tl.store(copies + places, weight, inside)


@triton.jit
def _symmetric_product(
    results: tl.tensor,
    matrices: tl.tensor,
    size: int,
    depth: int,
    constant: float,
    linear: float,
    quadratic: float,
    TRANSPOSED: tl.constexpr,
    POLYNOMIAL: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    tiles = tl.cdiv(size, TILE)
    in_triangle = tiles * (tiles + 1) // 2
    matrix, place = (tl.program_id(0) // in_triangle).to(tl.int64), tl.program_id(0) % in_triangle
    # Row r of the triangle begins at r (r + 1) / 2. The 2 for a 1 keeps the root clear of whole numbers.
    tile_row = ((tl.sqrt_rn(8.0 * place + 2.0) - 1) / 2).to(tl.int32)
    tile_column = place - tile_row * (tile_row + 1) // 2
    rows, columns = tile_row * TILE + tl.arange(0, TILE), tile_column * TILE + tl.arange(0, TILE)
    inner, start = tl.arange(0, DEPTH), matrices + matrix * size * depth
    row_stride, depth_stride = 1 if TRANSPOSED else depth, size if TRANSPOSED else 1
    left = start + rows[:, None] * row_stride + inner[None, :] * depth_stride
    right = start + columns[None, :] * row_stride + inner[:, None] * depth_stride

    total = tl.zeros((TILE, TILE), tl.float32)
    for done in range(0, depth, DEPTH):
        ahead = inner < depth - done
        lefts = tl.load(left, (rows < size)[:, None] & ahead[None, :], other=0.0)
        total = tl.dot(lefts, tl.load(right, ahead[:, None] & (columns < size)[None, :], other=0.0), total)
        left, right = left + DEPTH * depth_stride, right + DEPTH * depth_stride

    inside = (rows < size)[:, None] & (columns < size)[None, :]
    if POLYNOMIAL:
        own = tl.load(start + rows[:, None] * row_stride + columns[None, :] * depth_stride, inside, other=0.0)
        total = quadratic * total + linear * own.to(tl.float32)
        total += tl.where(rows[:, None] == columns[None, :], constant, 0.0)
    values, result = total.to(results.dtype.element_ty), results + matrix * size * size
    tl.store(result + rows[:, None] * size + columns[None, :], values, inside)
    if tile_row != tile_column:
        tl.store(result + columns[:, None] * size + rows[None, :], values.T, inside.T)
