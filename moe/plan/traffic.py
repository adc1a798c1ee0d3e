"""The bytes that one rank's collectives send, and how many of them leave its node."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

KINDS = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all", "send")


@dataclass
class Traffic:
    """By kind of collective. A group is given as its ranks' numbers in the whole run, the sender's first."""

    ranks_per_node: int
    within: dict[str, float] = field(default_factory=lambda: dict.fromkeys(KINDS, 0.0))
    between: dict[str, float] = field(default_factory=lambda: dict.fromkeys(KINDS, 0.0))
    calls: Counter[str] = field(default_factory=Counter)

    def add_ring(self, kind: str, group: Sequence[int], whole: float, times: int = 1) -> None:
        """Of a tensor of `whole` bytes. A ring leaves each node once, and every rank is given its share of that."""
        if len(group) > 1:
            sent = times * whole * (len(group) - 1) / len(group) * (2 if kind == "all_reduce" else 1)
            nodes = len({rank // self.ranks_per_node for rank in group})
            crossing = sent * nodes / len(group) if nodes > 1 else 0
            self.between[kind] += crossing
            self.within[kind] += sent - crossing
            self.calls[kind] += times

    def add_all_to_all(self, group: Sequence[int], to_each: Sequence[float], times: int = 1) -> None:
        for rank, size in zip(group[1:], to_each[1:], strict=True):
            self._path(group[0], rank)["all_to_all"] += times * size
        self.calls["all_to_all"] += times * (len(group) > 1)

    def add_send(self, sender: int, receiver: int, size: float, times: int = 1) -> None:
        self._path(sender, receiver)["send"] += times * size
        self.calls["send"] += times

    def _path(self, sender: int, receiver: int) -> dict[str, float]:
        return self.within if sender // self.ranks_per_node == receiver // self.ranks_per_node else self.between

    def sent(self, kind: str) -> float:
        return self.within[kind] + self.between[kind]

    def clear(self) -> None:
        self.within, self.between = dict.fromkeys(KINDS, 0.0), dict.fromkeys(KINDS, 0.0)
        self.calls.clear()
