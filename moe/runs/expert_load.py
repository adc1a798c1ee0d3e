"""The experts' load on the validation text, as expert_load.json stores it."""

from collections.abc import Mapping
from typing import NamedTuple


class ExpertLoad(NamedTuple):
    layers: list[int]  # the blocks' numbers, from 0
    counts: list[list[int]]  # [L, E]
    sources: Mapping[str, list[list[int]]] = {}  # the same for each source of a mix
