"""The two kernels. A token is two tiles [N, D / 2]: each pair's first channel, and its second. Tensors are contiguous.

The channels that do not turn are paired up as well, with an angle of zero.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_WARPS_IN_BACKWARD = 4096  # enough to fill a large GPU. Each program leaves one row of the weight's gradient.


def fill_turned(result: Tensor, heads: Tensor, weight: Tensor, rotary: Tensor, eps: float) -> None:
    batch, length = heads.shape[:2]
    _turn[(batch * length,)](result, heads, weight, rotary, length, eps, **_layout(heads, weight, rotary))


def gradients(grad: Tensor, heads: Tensor, weight: Tensor, rotary: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Of `heads` and `weight`."""
    (batch, length), layout = heads.shape[:2], _layout(heads, weight, rotary)
    programs = min(batch * length, _WARPS_IN_BACKWARD // layout["num_warps"])
    result, parts = heads.new_empty(heads.shape), heads.new_empty((programs, weight.shape[0]), dtype=torch.float32)
    _turn_back[(programs,)](result, parts, grad, heads, weight, rotary, batch * length, length, eps, **layout)
    return result, parts.sum(0).to(weight.dtype)


def _layout(heads: Tensor, weight: Tensor, rotary: Tensor) -> dict[str, Any]:
    count, size = heads.shape[2:]
    rows, columns = (1 << (number - 1).bit_length() for number in (count, size // 2))
    shape = {"HEADS": count, "SIZE": size, "PAIRS": rotary.shape[-1], "NORMED": weight.shape[0]}
    return shape | {"ROWS": rows, "COLUMNS": columns, "num_warps": min(max(rows * columns // 256, 1), 16)}


@triton.jit
def _places(
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SHARED: tl.constexpr = False,
) -> tuple:
    """Within a token, or a weight that may be SHARED by the heads: the first channels, the second, and which exist."""
    rows, pairs = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    starts = rows * (0 if SHARED else SIZE)
    first = starts + pairs + tl.where(pairs < PAIRS, 0, PAIRS)
    second = starts + pairs + tl.where(pairs < PAIRS, PAIRS, SIZE // 2)
    return first, second, (rows < HEADS) & (pairs < SIZE // 2)


@triton.jit
def _load(source: tl.tensor, first: tl.tensor, second: tl.tensor, exists: tl.tensor) -> tuple:
    x, y = tl.load(source + first, exists, other=0.0), tl.load(source + second, exists, other=0.0)
    return x.to(tl.float32), y.to(tl.float32)


@triton.jit
def _angles(rotary: tl.tensor, position: int, length: int, PAIRS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple:
    pairs = tl.arange(0, COLUMNS)[None, :]
    cos = tl.load(rotary + position * PAIRS + pairs, pairs < PAIRS, other=1.0)
    return cos, tl.load(rotary + (length + position) * PAIRS + pairs, pairs < PAIRS, other=0.0)


@triton.jit
def _mean(tile: tl.tensor, SIZE: tl.constexpr, NORMED: tl.constexpr) -> tl.tensor:
    """Over the channels that one norm spans, of a tile that holds the sum of each pair."""
    return (tl.sum(tile, 1)[:, None] if NORMED == SIZE else tl.sum(tile)) * (1 / NORMED)


@triton.jit(do_not_specialize=["length"])
def _turn(
    result: tl.tensor,
    heads: tl.tensor,
    weight: tl.tensor,
    rotary: tl.tensor,
    length: int,
    eps: float,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    NORMED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    first, second, exists = _places(HEADS, SIZE, PAIRS, ROWS, COLUMNS)
    start = tl.program_id(0).to(tl.int64) * (HEADS * SIZE)
    x, y = _load(heads + start, first, second, exists)
    weight_x, weight_y = _load(weight, *_places(HEADS, SIZE, PAIRS, ROWS, COLUMNS, SHARED=NORMED == SIZE))
    cos, sin = _angles(rotary, tl.program_id(0) % length, length, PAIRS, COLUMNS)
    scale = tl.rsqrt(_mean(x * x + y * y, SIZE, NORMED) + eps)
    x, y = x * scale * weight_x, y * scale * weight_y
    tl.store(result + start + first, x * cos - y * sin, exists)
    tl.store(result + start + second, y * cos + x * sin, exists)


@triton.jit(do_not_specialize=["num_tokens", "length"])
def _turn_back(
    result: tl.tensor,
    parts: tl.tensor,
    grad: tl.tensor,
    heads: tl.tensor,
    weight: tl.tensor,
    rotary: tl.tensor,
    num_tokens: int,
    length: int,
    eps: float,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    NORMED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    first, second, exists = _places(HEADS, SIZE, PAIRS, ROWS, COLUMNS)
    weight_x, weight_y = _load(weight, *_places(HEADS, SIZE, PAIRS, ROWS, COLUMNS, SHARED=NORMED == SIZE))
    sum_x, sum_y = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for token in range(tl.program_id(0), num_tokens, tl.num_programs(0)):
        start = tl.cast(token, tl.int64) * (HEADS * SIZE)
        x, y = _load(heads + start, first, second, exists)
        grad_x, grad_y = _load(grad + start, first, second, exists)
        cos, sin = _angles(rotary, token % length, length, PAIRS, COLUMNS)
        grad_x, grad_y = grad_x * cos + grad_y * sin, grad_y * cos - grad_x * sin
        scale = tl.rsqrt(_mean(x * x + y * y, SIZE, NORMED) + eps)
        x, y = x * scale, y * scale
        sum_x, sum_y = sum_x + grad_x * x, sum_y + grad_y * y
        grad_x, grad_y = grad_x * weight_x, grad_y * weight_y
        along = _mean(grad_x * x + grad_y * y, SIZE, NORMED)
        tl.store(result + start + first, scale * (grad_x - along * x), exists)
        tl.store(result + start + second, scale * (grad_y - along * y), exists)

    if NORMED == SIZE:  # the heads share the weight
        sum_x, sum_y = tl.sum(sum_x, 0)[None, :], tl.sum(sum_y, 0)[None, :]
        first, second, exists = _places(1, SIZE, PAIRS, 1, COLUMNS)
    tl.store(parts + tl.program_id(0) * NORMED + first, sum_x, exists)
    tl.store(parts + tl.program_id(0) * NORMED + second, sum_y, exists)
