"""Tile shapes. They are fixed, not autotuned, so that a first call takes seconds and every run rounds alike."""

from typing import NamedTuple

import torch
from torch import Tensor


class Tiling(NamedTuple):
    """Of one product. Every tile is `TILE_ROWS` high."""

    columns: int
    depth: int  # of one step along the summed axis
    warps: int
    stages: int
    strip: int  # columns finished at a time; half as many of a weight's gradient in fp32
    tma: bool = False
    persistent: bool = False  # a program takes several tiles, and loads the next while it finishes one
    registers: int | None = None  # a cap, so that two programs fit on a multiprocessor
    copies: bool = False  # a weight's gradient first copies its tokens into rows, and does not gather as it goes

    def without_gather(self) -> "Tiling":
        """Of a weight's gradient: as many buffers, with no indices to load before the tokens."""
        return self._replace(stages=self.stages // 2 + 1)


class Tilings(NamedTuple):
    up: Tiling
    plain: Tiling  # the down projection, and the input's gradient
    back: Tiling  # through the down projection and the activation
    # Where these gather, the indices and the tokens share the stages: 7 give 4 buffers of each. See `without_gather`.
    gate_up_gradient: Tiling
    down_gradient: Tiling

    def for_fp8(self) -> "Tilings":
        """A step of the same bytes is twice as deep."""
        return Tilings(*(tiling._replace(depth=2 * tiling.depth) for tiling in self))


HOPPER = Tilings(
    up=Tiling(256, 64, 8, 4, 64, tma=True, persistent=True),
    plain=Tiling(256, 64, 8, 3, 256, tma=True, persistent=True),
    back=Tiling(128, 64, 8, 3, 64, tma=True, registers=128),
    gate_up_gradient=Tiling(256, 64, 8, 7, 128, tma=True, persistent=True),
    down_gradient=Tiling(256, 64, 8, 7, 128, tma=True, persistent=True),
)
# Where I would leave the last tile of 256 columns a quarter empty or more.
HOPPER_NARROW = HOPPER._replace(down_gradient=Tiling(128, 64, 4, 5, 128, tma=True))
# From I = 1536 on, the copy costs less than the gather would.
HOPPER_WIDE = HOPPER._replace(
    gate_up_gradient=HOPPER.gate_up_gradient._replace(copies=True),
    down_gradient=HOPPER.down_gradient._replace(copies=True),
)
# These fit the 99 KB of shared memory of the smallest supported GPU.
PORTABLE = Tilings(*(Tiling(128, 32, 8, stages, 32) for stages in (4, 4, 4, 7, 7)))
FLOAT32 = Tilings(*[Tiling(64, 16, 8, 3, 32)] * 5)


def choose_tilings(gate_up: Tensor, down: Tensor) -> Tilings:
    if down.dtype == torch.float32:
        return FLOAT32
    _, hidden, width = down.shape
    hopper = down.is_cuda and torch.cuda.get_device_properties(down.device).major == 9
    aligned = not any(number % 16 for number in (hidden, width, gate_up.data_ptr(), down.data_ptr()))
    if not hopper or not aligned or min(hidden, width) < 128:
        return PORTABLE
    if width >= 1536:
        return HOPPER_WIDE
    return HOPPER_NARROW if width <= 128 or 256 < width <= 384 else HOPPER


def narrow_tiling(rank: int, dtype: torch.dtype) -> Tiling:
    """For the products that have an adapter's rank as their columns. They only stream their wide operand."""
    columns = 16 if rank <= 16 else 32 if rank <= 32 else 64
    return Tiling(columns, 16 if dtype == torch.float32 else 64, 4, 4, columns)


def multiprocessors(device: torch.device) -> int:
    """On a CPU, which only Triton's interpreter uses, 1: every persistent program then takes several tiles."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
