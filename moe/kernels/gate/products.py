"""Splitting into terms, and the two products too deep for a plain `mm`. Tensors are contiguous, and T is above 0."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe.kernels.support import cdiv

# Three stages of these tiles take at most 96 KiB of shared memory: two programs fit on Hopper, and one on any Ampere.
_ROWS, _EXPERTS, _DEPTH, _STAGES = 128, 64, 64, 3
_PROGRAMS = 256  # the weight's gradient splits its tokens to give a large GPU about this many
_BLOCK = 1024


def split_weight(weight: Tensor) -> Tensor:
    """[E, H] -> [3E, H]: high, high, low."""
    return _split(weight.view(1, -1), low_at=2).view(-1, weight.shape[1])


def split_grad(grad: Tensor) -> Tensor:
    """[T, E] -> [T, 3E]: high, low, high. One product with the split weight then sums all the pairs but low * low."""
    return _split(grad, low_at=1)


def _split(matrix: Tensor, low_at: int) -> Tensor:
    rows, width = matrix.shape
    terms = matrix.new_empty((rows, 3 * width), dtype=torch.bfloat16)
    _write_terms[(cdiv(rows * width, _BLOCK),)](terms, matrix, rows, width, low_at, _BLOCK)
    return terms


def fill_logits(logits: Tensor, hidden: Tensor, weight_terms: Tensor) -> None:
    (tokens, width), num_experts = hidden.shape, logits.shape[1]
    _logits[(cdiv(tokens, _ROWS) * cdiv(num_experts, _EXPERTS),)](
        logits, hidden, weight_terms, tokens, width, num_experts, _ROWS, _EXPERTS, _DEPTH, num_stages=_STAGES
    )


def fill_weight_gradient(result: Tensor, hidden: Tensor, grad_terms: Tensor) -> None:
    (tokens, width), num_experts = hidden.shape, result.shape[0]
    tiles = cdiv(width, _ROWS) * cdiv(num_experts, _EXPERTS)
    steps = cdiv(tokens, _DEPTH * max(_PROGRAMS // tiles, 1))  # of each part
    parts = hidden.new_empty((cdiv(tokens, steps * _DEPTH), num_experts, width), dtype=torch.float32)
    _weight_gradient[(tiles, len(parts))](
        parts, hidden, grad_terms, tokens, steps, width, num_experts, _ROWS, _EXPERTS, _DEPTH, num_stages=_STAGES
    )
    torch.sum(parts, 0, out=result)


@triton.jit(do_not_specialize=["rows"])
def _write_terms(
    terms: tl.tensor, matrix: tl.tensor, rows: int, WIDTH: tl.constexpr, LOW_AT: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = places < tl.cast(rows, tl.int64) * WIDTH
    values = tl.load(matrix + places, inside, other=0.0)
    high = values.to(tl.bfloat16)
    low = (values - high.to(tl.float32)).to(tl.bfloat16)
    first = terms + places + places // WIDTH * (2 * WIDTH)
    tl.store(first, high, inside)
    tl.store(first + (3 - LOW_AT) * WIDTH, high, inside)
    tl.store(first + LOW_AT * WIDTH, low, inside)


@triton.jit
def _accumulate(total: tl.tensor, exact: tl.tensor, high: tl.tensor, low: tl.tensor) -> tl.tensor:
    # Tensor cores truncate as they accumulate, an error that grows with the depth. So each step starts from zero, and
    # an ordinary addition, which rounds, takes it from there. Triton would fold `total + dot(a, b)` back into the dot,
    # but not a dot that has an accumulator already.
    return total + tl.dot(exact, high, tl.dot(exact, low))


@triton.jit(do_not_specialize=["num_tokens"])
def _logits(
    logits: tl.tensor,
    hidden: tl.tensor,
    weight_terms: tl.tensor,
    num_tokens: int,
    WIDTH: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    EXPERTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    across = tl.cdiv(NUM_EXPERTS, EXPERTS)  # neighbouring programs read the same tokens, through L2
    tokens = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    experts = tl.program_id(0) % across * EXPERTS + tl.arange(0, EXPERTS)[None, :]
    depth = tl.arange(0, DEPTH)
    left = hidden + tokens * WIDTH + depth[None, :]
    right = weight_terms + experts * WIDTH + depth[:, None]

    total = tl.zeros((ROWS, EXPERTS), tl.float32)
    for step in range(0, WIDTH, DEPTH):
        exact = tl.load(left + step, (tokens < num_tokens) & (step + depth[None, :] < WIDTH), other=0.0)
        inside = (experts < NUM_EXPERTS) & (step + depth[:, None] < WIDTH)
        high = tl.load(right + step, inside, other=0.0)
        low = tl.load(right + (step + 2 * NUM_EXPERTS * WIDTH), inside, other=0.0)
        total = _accumulate(total, exact, high, low)
    tl.store(logits + tokens * NUM_EXPERTS + experts, total, (tokens < num_tokens) & (experts < NUM_EXPERTS))


@triton.jit(do_not_specialize=["num_tokens", "steps"])
def _weight_gradient(
    parts: tl.tensor,
    hidden: tl.tensor,
    grad_terms: tl.tensor,
    num_tokens: int,
    steps: int,
    WIDTH: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    EXPERTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    across, part = tl.cdiv(NUM_EXPERTS, EXPERTS), tl.program_id(1)
    features = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)[:, None]
    experts = tl.program_id(0) % across * EXPERTS + tl.arange(0, EXPERTS)[None, :]
    depth = tl.arange(0, DEPTH)
    left = hidden + features + depth[None, :] * WIDTH
    right = grad_terms + experts + depth[:, None] * (3 * NUM_EXPERTS)

    total = tl.zeros((ROWS, EXPERTS), tl.float32)
    for step in range(steps):
        first = (part * steps + step) * DEPTH
        remaining, offset = num_tokens - first, first.to(tl.int64)
        exact = tl.load(left + offset * WIDTH, (features < WIDTH) & (depth[None, :] < remaining), other=0.0)
        inside = (experts < NUM_EXPERTS) & (depth[:, None] < remaining)
        high = tl.load(right + offset * (3 * NUM_EXPERTS), inside, other=0.0)
        low = tl.load(right + (offset * (3 * NUM_EXPERTS) + NUM_EXPERTS), inside, other=0.0)
        total = _accumulate(total, exact, high, low)
    tl.store(
        parts + (part * NUM_EXPERTS + experts) * WIDTH + features, total, (features < WIDTH) & (experts < NUM_EXPERTS)
    )
