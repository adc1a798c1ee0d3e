"""Initial weights that depend on the seed alone, whatever the device and the layout."""

import math
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor, nn

from moe.model.roles import described_parameters
from moe.parallel.dtensor import shard_offsets, to_local

_BLOCK_ELEMENTS = 2**18


@torch.no_grad()
def initialize(model: nn.Module, seed: int, std: float) -> None:
    """Biases are 0, norms 1 and matrices normal. Each rank draws only the blocks of rows that its shards touch."""
    for each in described_parameters(model):
        if each.matrices:
            _fill_normal(each.parameter, (seed, zlib.crc32(each.name.encode())), std)
        else:
            to_local(each.parameter).fill_(each.role == "norm")
    for buffer in model.buffers():
        buffer.zero_()


def _fill_normal(tensor: Tensor, key: tuple[int, int], std: float) -> None:
    shard = to_local(tensor).detach()
    if shard.numel() == 0:
        return
    first, *offsets = shard_offsets(tensor)
    end = first + len(shard)
    columns = [slice(offset, offset + size) for offset, size in zip(offsets, shard.shape[1:], strict=True)]
    height = max(1, _BLOCK_ELEMENTS // math.prod(tensor.shape[1:]))

    def fill(top: int) -> None:
        shape = (min(height, len(tensor) - top), *tensor.shape[1:])
        block = np.random.default_rng((*key, top)).standard_normal(shape, dtype=np.float32) * np.float32(std)
        start, stop = max(top, first), min(top + height, end)
        shard[start - first : stop - first] = torch.from_numpy(block[start - top : stop - top, *columns])

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(fill, range(first - first % height, end, height)))
