"""Packing whole conversations into sequences, in the same memory however many there are."""

import bisect
from collections.abc import Iterator
from dataclasses import astuple, dataclass

import numpy as np

from moe.data.chat.tokens import CELL, LEARNED, OPENS, PADDING
from moe.data.reading.token_files import Tokens

_BLOCK = 1 << 18  # cells
_POOL = 256  # so many sequences' worth of conversations are packed together. A change needs a new `tokens.VERSION`.


@dataclass
class Tally:
    conversations: int = 0
    too_long: int = 0
    left_out: int = 0  # the others of those that were too long are truncated
    tokens: int = 0  # that are packed
    learned: int = 0


TALLY_CELLS = 2 * len(astuple(Tally()))


def next_opening(cells: Tokens, at: int) -> int:
    """Where the first conversation from `at` on begins, or the last one if none does."""
    for start in range(at, len(cells), _BLOCK):
        if len(found := _openings(cells[start : start + _BLOCK])):
            return start + int(found[0])
    for stop in range(at, 0, -_BLOCK):
        if len(found := _openings(cells[(start := max(0, stop - _BLOCK)) : stop])):
            return start + int(found[-1])
    return 0


def pack(cells: Tokens, length: int, truncate: bool) -> Iterator[np.ndarray]:
    """Sequences of `length` cells, and at the end the `Tally` as 64-bit numbers."""
    tally, pool, pooled = Tally(), [], 0
    for chat in _conversations(cells):
        kept = chat[:length]
        learned = int(np.count_nonzero(kept & LEARNED))
        tally.conversations += 1
        tally.too_long += len(chat) > length
        if len(chat) > length and not (truncate and learned):
            tally.left_out += 1
            continue
        tally.tokens, tally.learned = tally.tokens + len(kept), tally.learned + learned
        pool.append(kept.copy())  # a view would keep its whole block
        if (pooled := pooled + len(kept)) >= _POOL * length:
            yield _best_fit(pool, length)
            pool, pooled = [], 0
    yield _best_fit(pool, length)
    yield np.array(astuple(tally), "<i8").view(CELL)


def read_tally(packed: Tokens) -> Tally:
    return Tally(*np.array(packed[-TALLY_CELLS:], CELL).view("<i8").tolist())


def _best_fit(pool: list[np.ndarray], length: int) -> np.ndarray:
    """The longest first, each into the fullest sequence that has room for it."""
    rows: list[np.ndarray] = []
    rooms: list[tuple[int, int]] = []  # free cells and the row's number, in rising order
    for chat in sorted(pool, key=len, reverse=True):
        if (at := bisect.bisect_left(rooms, (len(chat), 0))) == len(rooms):
            rooms.append((length, len(rows)))
            rows.append(np.full(length, PADDING, CELL))
        free, row = rooms.pop(at)
        rows[row][length - free :][: len(chat)] = chat
        bisect.insort(rooms, (free - len(chat), row))
    return np.array(rows, CELL)


def _conversations(cells: Tokens) -> Iterator[np.ndarray]:
    rest = np.empty(0, CELL)
    for start in range(0, len(cells), _BLOCK):
        block = np.concatenate([rest, np.asarray(cells[start : start + _BLOCK], CELL)])
        *whole, rest = np.split(block, _openings(block)[1:])
        yield from whole
    if len(rest):
        yield rest


def _openings(cells: Tokens) -> np.ndarray:
    return np.flatnonzero(np.asarray(cells, CELL) & OPENS)
