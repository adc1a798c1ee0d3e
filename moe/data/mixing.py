"""Which source each sequence of a stream comes from. Any position can be looked up without those before it."""

import heapq
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple


class _Fork(NamedTuple):
    first: "_Fork | int"  # a number is a source
    second: "_Fork | int"
    share: Fraction  # of the first

    def to_first(self, count: int) -> int:
        """Of the first `count` sequences that come here: the nearest whole number to its share."""
        return (2 * count * self.share.numerator + self.share.denominator) // (2 * self.share.denominator)


class Interleaving:
    """The sources are the leaves of a Huffman tree, and each fork deals to its two sides as evenly as can be.

    A fork rounds by half a sequence at most, and a source feels an ancestor's rounding only in proportion to its share
    of it. So at every position each source is within 1.7 sequences of its share, and each of two within half a one.
    Checkpoints rely on this order, so it must never change.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        self._sources = len(weights)
        # As they are written, so that 0.3 to 0.1 is 3 to 1.
        heap: list[tuple[Fraction, int, _Fork | int]] = [
            (Fraction(str(weight)), source, source) for source, weight in enumerate(weights) if weight
        ]
        heapq.heapify(heap)
        while len(heap) > 1:
            (light, order, second), (heavy, _, first) = heapq.heappop(heap), heapq.heappop(heap)
            heapq.heappush(heap, (light + heavy, order, _Fork(first, second, heavy / (light + heavy))))
        self._root = heap[0][2]

    def locate(self, position: int) -> tuple[int, int]:
        """The source of the sequence at `position`, and how many of its sequences came before."""
        node = self._root
        while isinstance(node, _Fork):
            before = node.to_first(position)
            is_first = node.to_first(position + 1) > before
            node, position = (node.first, before) if is_first else (node.second, position - before)
        return node, position

    def counts(self, total: int) -> list[int]:
        """How many of the first `total` sequences come from each source."""
        counts, pending = [0] * self._sources, [(self._root, total)]
        while pending:
            node, count = pending.pop()
            if isinstance(node, _Fork):
                pending += [(node.first, node.to_first(count)), (node.second, count - node.to_first(count))]
            else:
                counts[node] = count
        return counts
