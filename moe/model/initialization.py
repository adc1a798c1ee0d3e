"""Initial weights that depend on the seed alone, whatever the device and the layout."""

import functools
import math
import operator
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import nn

from moe.model.roles import Described, described_parameters
from moe.parallel.dtensor import shard_offsets, to_local

_BLOCK_ELEMENTS = 2**18


@torch.no_grad()
def initialize(model: nn.Module, seed: int, std: float) -> None:
    """Biases are 0, norms 1 and matrices normal. Each rank draws only the blocks of rows that its shards touch."""
    own = [each for each in described_parameters(model) if not each.factor]
    _run(draw for each in own if each.matrices for draw in _draws(each, seed, std))
    for each in own:
        if not each.matrices:
            to_local(each.parameter).fill_(each.role == "norm")
    for module in model.modules():
        if list(module.buffers(recurse=False)):  # no buffer is sharded, so its module can fill it
            module.reset_parameters()  # type: ignore[operator]


@torch.no_grad()
def initialize_adapters(model: nn.Module, seed: int) -> None:
    """B is 0, so that they start without effect. A has the variance that PEFT gives it."""
    for each in described_parameters(model):
        if each.factor == "a":
            _run(_draws(each, seed, (3 * each.parameter.shape[-1]) ** -0.5))
        elif each.factor == "b":
            to_local(each.parameter).zero_()


def _run(draws: Iterable[Callable[[], None]]) -> None:
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(operator.call, draws))


def _draws(described: Described, seed: int, std: float) -> list[Callable[[], None]]:
    """Each fills the shard's part of one block. A rank with one expert has only one for each parameter."""
    tensor, key = described.parameter, (seed, zlib.crc32(described.name.encode()))
    shard = to_local(tensor).detach()
    if shard.numel() == 0:
        return []
    first, *offsets = shard_offsets(tensor)
    end = first + len(shard)
    columns = [slice(offset, offset + size) for offset, size in zip(offsets, shard.shape[1:], strict=True)]
    height = max(1, _BLOCK_ELEMENTS // math.prod(tensor.shape[1:]))

    def fill(top: int) -> None:
        shape = (min(height, len(tensor) - top), *tensor.shape[1:])
        block = np.random.default_rng((*key, top)).standard_normal(shape, dtype=np.float32)
        block *= np.float32(std)
        start, stop = max(top, first), min(top + height, end)
        shard[start - first : stop - first] = torch.from_numpy(block[start - top : stop - top, *columns])

    return [functools.partial(fill, top) for top in range(first - first % height, end, height)]
