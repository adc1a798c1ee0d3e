"""The passes that multiply no matrices. Each sums in fp32, in a fixed order."""

import triton
import triton.language as tl
from torch import Tensor

from moe.kernels.experts.access import load_rows
from moe.kernels.experts.buffers import Schedule
from moe.kernels.experts.tiling import multiprocessors
from moe.kernels.support import cdiv


def fill_combined(
    result: Tensor,
    rows: Tensor,
    schedule: Schedule,
    weights: Tensor | None = None,
    bias: Tensor | None = None,
    expert_ids: Tensor | None = None,
) -> None:
    """[T, H]: the sum over each token's `rows` [R, H] of (row + its expert's bias) * routing weight."""
    (num_tokens, top_k), width, columns = schedule.rows.shape, rows.shape[1], 512
    _combine[(num_tokens * cdiv(width, columns),)](
        result, rows, schedule.rows, weights, bias, expert_ids, width, top_k, columns, num_warps=1
    )


def fill_routing_gradient(
    result: Tensor, terms: Tensor, grad: Tensor, bias: Tensor | None, expert_ids: Tensor, schedule: Schedule
) -> None:
    """[T, K]: the sum of each slot's `terms` [R, any], plus <its token's `grad` [T, H], its expert's bias>."""
    num_slots, slots = result.numel(), 256 if bias is None else 16
    _routing_gradient[(cdiv(num_slots, slots),)](
        result, terms, grad, bias, expert_ids, schedule.rows,
        num_slots, grad.shape[1], result.shape[1], terms.shape[1], slots,
    )  # fmt: skip


def fill_bias_gradient(result: Tensor, source: Tensor, schedule: Schedule, weights: Tensor | None = None) -> None:
    """[E, N]: each expert's sum of rows [R, N] or, given the routing weights, its weighted sum of tokens [T, N]."""
    (num_experts, width), columns = result.shape, 128
    _bias_gradient[(cdiv(width, columns), num_experts)](
        result, source, weights, schedule.slots, schedule.tokens, schedule.runs, width, 64, columns
    )


def clear_unused_rows(rows: Tensor, schedule: Schedule) -> None:
    """Zeroes the sentinels' rows of [R, N]. Nothing reads them, but an operator's results must be repeatable."""
    _clear[(4 * multiprocessors(rows.device),)](rows, schedule.totals, len(rows), rows.shape[1], 1024)


@triton.jit(do_not_specialize_on_alignment=["weights", "expert_ids"])
def _combine(
    result: tl.tensor,
    rows: tl.tensor,
    slot_rows: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    expert_ids: tl.tensor,
    width: int,
    TOP_K: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    across = tl.cdiv(width, COLUMNS)
    token = tl.program_id(0) // across
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for choice in tl.static_range(TOP_K):
        slot = token * TOP_K + choice
        row = tl.load(slot_rows + slot)
        mask = (columns < width) & (row >= 0)
        value = tl.load(rows + row.to(tl.int64) * width + columns, mask, other=0.0).to(tl.float32)
        if bias is not None:
            value += tl.load(bias + tl.load(expert_ids + slot) * width + columns, mask, other=0.0).to(tl.float32)
        if weights is not None:
            value *= tl.where(row >= 0, tl.load(weights + slot), 0.0)  # a sentinel's weight may be NaN
        total += value
    tl.store(result + token.to(tl.int64) * width + columns, total, columns < width)


@triton.jit(do_not_specialize=["num_slots"], do_not_specialize_on_alignment=["expert_ids"])
def _routing_gradient(
    result: tl.tensor,
    terms: tl.tensor,
    grad: tl.tensor,
    bias: tl.tensor,
    expert_ids: tl.tensor,
    slot_rows: tl.tensor,
    num_slots: int,
    width: int,
    TOP_K: tl.constexpr,
    TERMS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    slots = tl.program_id(0) * SLOTS + tl.arange(0, SLOTS)
    rows = tl.load(slot_rows + slots, slots < num_slots, other=-1).to(tl.int64)
    live = rows >= 0
    total = tl.zeros((SLOTS,), tl.float32)
    for term in range(TERMS):
        total += tl.load(terms + rows * TERMS + term, live, other=0.0)
    if bias is not None:
        grads = grad + (slots // TOP_K).to(tl.int64)[:, None] * width
        biases = bias + tl.load(expert_ids + slots, live, other=0)[:, None] * width
        for column in range(0, width, 256):
            columns = column + tl.arange(0, 256)[None, :]
            mask = live[:, None] & (columns < width)
            left, right = tl.load(grads + columns, mask, other=0.0), tl.load(biases + columns, mask, other=0.0)
            total += tl.sum(left.to(tl.float32) * right.to(tl.float32), 1)
    tl.store(result + slots, total, slots < num_slots)


@triton.jit(do_not_specialize_on_alignment=["weights"])
def _bias_gradient(
    result: tl.tensor,
    source: tl.tensor,
    weights: tl.tensor,
    row_slots: tl.tensor,
    row_tokens: tl.tensor,
    runs: tl.tensor,
    width: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    record = runs + 4 * tl.program_id(1)
    expert, first, count = tl.load(record), tl.load(record + 1), tl.load(record + 2)
    column = tl.program_id(0) * COLUMNS
    columns = column + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(0, count, ROWS):
        if weights is None:
            total += load_rows(source, first + step, count - step, column, width, width, ROWS, COLUMNS).to(tl.float32)
        else:
            rows, live = first + step + tl.arange(0, ROWS), tl.arange(0, ROWS) < count - step
            tokens = tl.load(row_tokens + rows, live, other=0).to(tl.int64)
            scale = tl.load(weights + tl.load(row_slots + rows, live, other=0), live, other=0.0)
            mask = live[:, None] & (columns < width)[None, :]
            tile = tl.load(source + tokens[:, None] * width + columns[None, :], mask, other=0.0)
            total += tile.to(tl.float32) * scale[:, None]
    tl.store(result + expert * width + columns, tl.sum(total, 0), columns < width)


@triton.jit(do_not_specialize=["num_rows"])
def _clear(rows: tl.tensor, totals: tl.tensor, num_rows: int, width: int, COLUMNS: tl.constexpr) -> None:
    for row in range(tl.load(totals + 1) + tl.program_id(0), num_rows, tl.num_programs(0)):
        for column in range(0, width, COLUMNS):
            columns = column + tl.arange(0, COLUMNS)
            tl.store(rows + tl.cast(row, tl.int64) * width + columns, 0.0, columns < width)
