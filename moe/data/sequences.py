"""A source's tokens, cut into numbered sequences."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from moe.data.chat.packing import TALLY_CELLS, Tally, read_tally
from moe.data.chat.tokens import CELL, ID, LEARNED, OPENS, PADDING
from moe.data.reading.token_files import Tokens


class Row(NamedTuple):
    """One sequence without its padding. The last two are None for a single document whose targets all count."""

    inputs: np.ndarray
    targets: np.ndarray
    ends: np.ndarray | None = None  # true at a document's last token
    counted: np.ndarray | None = None


@dataclass(frozen=True)
class Text:
    """Documents end to end. A sequence may begin and end anywhere in one."""

    tokens: Tokens
    length: int
    end: int | None = None  # the token that ends a document, if documents are masked from each other
    reopens: bool = False  # the same token also begins each document

    def __len__(self) -> int:
        """With the last, which may be short."""
        return max(0, math.ceil((len(self.tokens) - 1) / self.length))

    @property
    def epoch(self) -> int:
        """The sequences that are fit to train on."""
        return max(0, (len(self.tokens) - 1) // self.length)

    @property
    def size(self) -> int:
        return len(self.tokens)

    def row(self, index: int) -> Row:
        window = np.asarray(self.tokens[index * self.length : (index + 1) * self.length + 1])
        inputs, targets = window[:-1], window[1:]
        if self.end is None:
            return Row(inputs, targets)
        ends = (inputs == self.end) & (targets == self.end if self.reopens else True)
        return Row(inputs, targets, ends, ~ends)


@dataclass(frozen=True)
class Chats:
    """Whole conversations, as `chat.packing.pack` gives them."""

    cells: Tokens
    length: int

    def __len__(self) -> int:
        return (len(self.cells) - TALLY_CELLS) // self.length

    @property
    def epoch(self) -> int:
        return len(self)

    @property
    def size(self) -> int:
        return self.tally.tokens

    @property
    def tally(self) -> Tally:
        return read_tally(self.cells)

    def row(self, index: int) -> Row:
        cells = np.asarray(self.cells[index * self.length : (index + 1) * self.length], CELL)
        cells = cells[cells != PADDING]
        following = np.append(cells[1:], OPENS)
        return Row(cells & ID, following & ID, following & OPENS > 0, following & LEARNED > 0)


Sequences = Text | Chats
