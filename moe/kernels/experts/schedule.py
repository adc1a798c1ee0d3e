"""A stable counting sort of the slots by expert, and the tables from which the products find their work."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe.kernels.experts.buffers import TILE_ROWS, Schedule
from moe.kernels.support import cdiv

_CHUNK = 128  # slots per program, which ranks them by comparing all pairs


def build_schedule(expert_ids: Tensor, num_experts: int, schedule: Schedule) -> None:
    """Fills `schedule` from contiguous ids [T, K]."""
    num_slots, num_rows = expert_ids.numel(), len(schedule.slots)
    chunks = cdiv(num_slots, _CHUNK)
    # Expert-major, so that one running sum gives the row at which each chunk's share of each expert ends.
    counts = expert_ids.new_empty((num_experts + 1) * chunks, dtype=torch.int32)
    _count[(chunks,)](expert_ids, counts, num_slots, num_experts, _CHUNK)
    ends = counts.cumsum(0, dtype=torch.int32)
    _place[(chunks,)](
        expert_ids, ends, schedule.slots, schedule.tokens, schedule.rows,
        num_slots, num_rows, num_experts, expert_ids.shape[1], _CHUNK,
    )  # fmt: skip
    _describe[(len(schedule.tiles),)](
        ends, schedule.tiles, schedule.runs, schedule.totals,
        chunks, num_rows, num_experts, triton.next_power_of_2(num_experts), TILE_ROWS, num_warps=1,
    )  # fmt: skip


@triton.jit
def _load_chunk(expert_ids: tl.tensor, num_slots: int, num_experts: int, CHUNK: tl.constexpr) -> tuple:
    """This program's slots and their experts. Every sentinel becomes E."""
    slots = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    ids = tl.load(expert_ids + slots, slots < num_slots, other=num_experts)
    return slots, tl.where((ids >= 0) & (ids < num_experts), ids, num_experts).to(tl.int32)


@triton.jit(do_not_specialize=["num_slots"], do_not_specialize_on_alignment=["expert_ids"])
def _count(expert_ids: tl.tensor, counts: tl.tensor, num_slots: int, num_experts: int, CHUNK: tl.constexpr) -> None:
    _, ids = _load_chunk(expert_ids, num_slots, num_experts, CHUNK)
    for first in range(0, num_experts + 1, 64):
        experts = first + tl.arange(0, 64)
        found = tl.sum((ids[:, None] == experts[None, :]).to(tl.int32), 0)
        tl.store(counts + experts * tl.num_programs(0) + tl.program_id(0), found, experts <= num_experts)


@triton.jit(do_not_specialize=["num_slots", "num_rows"], do_not_specialize_on_alignment=["expert_ids"])
def _place(
    expert_ids: tl.tensor,
    ends: tl.tensor,
    row_slots: tl.tensor,
    row_tokens: tl.tensor,
    slot_rows: tl.tensor,
    num_slots: int,
    num_rows: int,
    num_experts: int,
    TOP_K: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    slots, ids = _load_chunk(expert_ids, num_slots, num_experts, CHUNK)
    # Summed over the first axis, as in `_count`, which keeps each sum within a thread.
    from_end = tl.sum(((ids[:, None] == ids[None, :]) & (slots[:, None] >= slots[None, :])).to(tl.int32), 0)
    rows = tl.load(ends + ids * tl.num_programs(0) + tl.program_id(0)) - from_end
    fits = rows < num_rows
    tl.store(row_slots + rows, slots, fits)
    tl.store(row_tokens + rows, slots // TOP_K, fits)
    tl.store(slot_rows + slots, tl.where(fits & (ids < num_experts), rows, -1), slots < num_slots)


@triton.jit
def _pick(values: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(chosen, values, 0))


@triton.jit(do_not_specialize=["chunks", "num_rows"])
def _describe(
    chunk_ends: tl.tensor,
    tiles: tl.tensor,
    runs: tl.tensor,
    totals: tl.tensor,
    chunks: int,
    num_rows: int,
    num_experts: int,
    EXPERTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> None:
    """Program i describes tile i, and expert i if there is one."""
    index = tl.program_id(0)
    experts = tl.arange(0, EXPERTS)
    exists = experts < num_experts
    # The clamps keep every kernel inside the buffers even if the caller's bound on the rows was wrong.
    starts = tl.minimum(tl.load(chunk_ends + experts * chunks - 1, exists & (experts > 0), other=0), num_rows)
    ends = tl.minimum(tl.load(chunk_ends + (experts + 1) * chunks - 1, exists, other=0), num_rows)
    counts = ends - starts
    tile_counts = (counts + TILE_ROWS - 1) // TILE_ROWS
    first_tiles = tl.cumsum(tile_counts, 0) - tile_counts

    owner = (first_tiles <= index) & (index < first_tiles + tile_counts)
    tl.store(tiles + 4 * index, _pick(experts, owner))
    tl.store(tiles + 4 * index + 1, _pick(starts, owner))
    tl.store(tiles + 4 * index + 2, _pick(counts, owner))
    tl.store(tiles + 4 * index + 3, _pick(first_tiles, owner))
    if index < num_experts:
        count = _pick(counts, experts == index)
        rank = tl.sum(((counts > count) | ((counts == count) & (experts < index))).to(tl.int32))
        tl.store(runs + 4 * rank, index)
        tl.store(runs + 4 * rank + 1, _pick(starts, experts == index))
        tl.store(runs + 4 * rank + 2, count)
        tl.store(runs + 4 * rank + 3, _pick(first_tiles, experts == index))
    if index == 0:
        tl.store(totals, tl.sum(tile_counts))
        tl.store(totals + 1, tl.sum(counts))
