"""FlashAttention-2's three passes, with each tile's loop bounded by its documents.

A program owns a tile of one head's tokens in one sequence, and steps through the tokens on the other side. Scores are
in base 2. A tile's rows past the end of the sequence repeat its last token, and are never stored.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe.kernels.support import cdiv

_LOG2_E = tl.constexpr(math.log2(math.e))


class Tiling(NamedTuple):
    owned: int
    step: int
    warps: int
    stages: int


# For the output, the queries' gradient, and the keys' and values'.
HOPPER = Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 3)
SMALL = Tiling(64, 32, 4, 2), Tiling(32, 32, 4, 1), Tiling(32, 32, 4, 1)  # within 99 KB of shared memory


@triton.jit
def _pointers(
    tensor: tl.tensor,
    tokens: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    length: tl.tensor,
) -> tl.tensor:
    """Of `tensor` [B, S, HEADS, SIZE], in this program's sequence."""
    first = tensor + (tl.program_id(2).to(tl.int64) * length * HEADS + head) * SIZE
    return first + tokens.to(tl.int64)[:, None] * (HEADS * SIZE) + tl.arange(0, PADDED)[None, :]


@triton.jit
def _load(
    tensor: tl.tensor,
    tokens: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    length: tl.tensor,
) -> tl.tensor:
    pointers = _pointers(tensor, tl.minimum(tokens, length - 1), head, HEADS, SIZE, PADDED, length)
    return tl.load(pointers) if SIZE == PADDED else tl.load(pointers, tl.arange(0, PADDED)[None, :] < SIZE, 0.0)


@triton.jit
def _store(
    tensor: tl.tensor,
    tile: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    length: tl.tensor,
) -> None:
    inside = (tokens[:, None] < length) & (tl.arange(0, PADDED)[None, :] < SIZE)
    pointers = _pointers(tensor, tokens, tl.program_id(1), HEADS, SIZE, PADDED, length)
    tl.store(pointers, tile.to(tensor.dtype.element_ty), inside)


@triton.jit
def _output(
    output: tl.tensor,
    log_sums: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    starts: tl.tensor,
    scale: tl.tensor,
    length: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    D: tl.constexpr,
    PD: tl.constexpr,
    V: tl.constexpr,
    PV: tl.constexpr,
    OWNED: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    first, head, sequence = tl.program_id(0) * OWNED, tl.program_id(1), tl.program_id(2).to(tl.int64)
    rows, shared = first + tl.arange(0, OWNED), head // (HEADS // KV_HEADS)
    start = tl.load(starts + sequence * length + tl.minimum(rows, length - 1))
    q = _load(query, rows, head, HEADS, D, PD, length)
    # Finite, since a row may see nothing in its first steps.
    peak = tl.full([OWNED], -1e30, tl.float32)
    total, result = tl.zeros([OWNED], tl.float32), tl.zeros([OWNED, PV], tl.float32)
    for at in range(tl.min(start, 0), tl.minimum(first + OWNED, length), STEP):
        columns = at + tl.arange(0, STEP)
        scores = tl.dot(q, tl.trans(_load(key, columns, shared, KV_HEADS, D, PD, length))) * (scale * _LOG2_E)
        seen = (columns[None, :] >= start[:, None]) & (columns[None, :] <= rows[:, None])
        scores = tl.where(seen, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        v = _load(value, columns, shared, KV_HEADS, V, PV, length)
        result = tl.dot(weights.to(v.dtype), v, result * decay[:, None])
        total, peak = total * decay + tl.sum(weights, 1), higher
    _store(output, result / total[:, None], rows, HEADS, V, PV, length)
    tl.store(log_sums + (sequence * HEADS + head) * length + rows, peak + tl.log2(total), rows < length)


@triton.jit
def _query_gradient(
    query_grad: tl.tensor,
    deltas: tl.tensor,
    grad: tl.tensor,
    output: tl.tensor,
    log_sums: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    starts: tl.tensor,
    scale: tl.tensor,
    length: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    D: tl.constexpr,
    PD: tl.constexpr,
    V: tl.constexpr,
    PV: tl.constexpr,
    OWNED: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """It also leaves `deltas`, each output's product with its gradient, for the next pass."""
    first, head, sequence = tl.program_id(0) * OWNED, tl.program_id(1), tl.program_id(2).to(tl.int64)
    rows, shared = first + tl.arange(0, OWNED), head // (HEADS // KV_HEADS)
    own = (sequence * HEADS + head) * length + tl.minimum(rows, length - 1)
    start, log_sum = tl.load(starts + sequence * length + tl.minimum(rows, length - 1)), tl.load(log_sums + own)
    q, upstream = _load(query, rows, head, HEADS, D, PD, length), _load(grad, rows, head, HEADS, V, PV, length)
    delta = tl.sum(upstream.to(tl.float32) * _load(output, rows, head, HEADS, V, PV, length).to(tl.float32), 1)
    tl.store(deltas + own, delta, rows < length)
    result = tl.zeros([OWNED, PD], tl.float32)
    for at in range(tl.min(start, 0), tl.minimum(first + OWNED, length), STEP):
        columns = at + tl.arange(0, STEP)
        k = _load(key, columns, shared, KV_HEADS, D, PD, length)
        v = _load(value, columns, shared, KV_HEADS, V, PV, length)
        seen = (columns[None, :] >= start[:, None]) & (columns[None, :] <= rows[:, None])
        weights = tl.where(seen, tl.exp2(tl.dot(q, tl.trans(k)) * (scale * _LOG2_E) - log_sum[:, None]), 0.0)
        score_grad = weights * (tl.dot(upstream, tl.trans(v)) - delta[:, None])
        result = tl.dot(score_grad.to(k.dtype), k, result)
    _store(query_grad, result * scale, rows, HEADS, D, PD, length)


@triton.jit
def _key_and_value_gradients(
    key_grad: tl.tensor,
    value_grad: tl.tensor,
    deltas: tl.tensor,
    grad: tl.tensor,
    log_sums: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    ends: tl.tensor,
    scale: tl.tensor,
    length: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    D: tl.constexpr,
    PD: tl.constexpr,
    V: tl.constexpr,
    PV: tl.constexpr,
    OWNED: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One of each per query head: with a program per key head, two key heads would leave most of the GPU idle."""
    first, head, sequence = tl.program_id(0) * OWNED, tl.program_id(1), tl.program_id(2).to(tl.int64)
    rows, shared = first + tl.arange(0, OWNED), head // (HEADS // KV_HEADS)
    end = tl.load(ends + sequence * length + tl.minimum(rows, length - 1))
    k, v = _load(key, rows, shared, KV_HEADS, D, PD, length), _load(value, rows, shared, KV_HEADS, V, PV, length)
    for_key, for_value = tl.zeros([OWNED, PD], tl.float32), tl.zeros([OWNED, PV], tl.float32)
    for at in range(first, tl.max(end, 0), STEP):
        columns = at + tl.arange(0, STEP)
        theirs = (sequence * HEADS + head) * length + tl.minimum(columns, length - 1)
        q = _load(query, columns, head, HEADS, D, PD, length)
        upstream = _load(grad, columns, head, HEADS, V, PV, length)
        seen = (columns[None, :] >= rows[:, None]) & (columns[None, :] < end[:, None])
        scores = tl.dot(k, tl.trans(q)) * (scale * _LOG2_E)
        weights = tl.where(seen, tl.exp2(scores - tl.load(log_sums + theirs)[None, :]), 0.0)
        for_value = tl.dot(weights.to(q.dtype), upstream, for_value)
        score_grad = weights * (tl.dot(v, tl.trans(upstream)) - tl.load(deltas + theirs)[None, :])
        for_key = tl.dot(score_grad.to(q.dtype), q, for_key)
    _store(key_grad, for_key * scale, rows, HEADS, D, PD, length)
    _store(value_grad, for_value, rows, HEADS, V, PV, length)


def fill_output(
    output: Tensor, log_sums: Tensor, query: Tensor, key: Tensor, value: Tensor, spans: Tensor, scale: float
) -> None:
    _launch(_output, tilings(query, value)[0], (output, log_sums), query, key, value, spans[0], scale)


def gradients(
    scale: float,
    grad: Tensor,
    output: Tensor,
    log_sums: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    query_grad, key_grad, value_grad, deltas = map(torch.empty_like, (query, query, output, log_sums))
    _, by_query, by_key = tilings(query, value)
    inputs = query, key, value
    _launch(_query_gradient, by_query, (query_grad, deltas, grad, output, log_sums), *inputs, spans[0], scale)
    _launch(_key_and_value_gradients, by_key, (key_grad, value_grad, deltas, grad, log_sums), *inputs, spans[1], scale)
    if key.shape[2] != query.shape[2]:
        key_grad, value_grad = (each.unflatten(2, (key.shape[2], -1)).sum(3) for each in (key_grad, value_grad))
    return query_grad, key_grad, value_grad


def tilings(query: Tensor, value: Tensor) -> tuple[Tiling, Tiling, Tiling]:
    roomy = query.is_cuda and torch.cuda.get_device_capability(query.device)[0] == 9
    return HOPPER if roomy and max(query.shape[-1], value.shape[-1]) <= 128 else SMALL


def _launch(
    kernel: Any,
    tiling: Tiling,
    tensors: tuple[Tensor, ...],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    scale: float,
) -> None:
    batch, length, heads, size = query.shape
    sizes = [each for true in (size, value.shape[-1]) for each in (true, max(16, 1 << (true - 1).bit_length()))]
    kernel[cdiv(length, tiling.owned), heads, batch](
        *tensors, query, key, value, bounds, scale, length, heads, key.shape[2], *sizes, tiling.owned, tiling.step,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
