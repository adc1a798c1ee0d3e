"""Tile shapes. They are fixed, not autotuned, so that a first call takes seconds and every run rounds alike."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe.kernels.experts.buffers import TILE_ROWS

LEAST_TUNED_WIDTH = 128  # narrower tokens or experts get the portable tiles, on Hopper too


class Tiling(NamedTuple):
    """Of one product. Every tile is `TILE_ROWS` high."""

    columns: int
    depth: int  # of one step along the summed axis
    warps: int
    stages: int
    strip: int  # columns finished at a time; half as many of a weight's gradient in fp32
    tma: bool = False
    # If not 0, a program takes several tiles, and loads the next while it finishes one. A product of rows starts so
    # many on each multiprocessor.
    persistent: int = 0
    registers: int | None = None  # a cap, so that two programs fit on a multiprocessor
    copies: bool = False  # a weight's gradient first copies its tokens into rows, and does not gather as it goes
    specialized: bool = False  # the kernels in `moe.kernels.fp8.hopper` run in place of the plain ones

    def without_gather(self) -> "Tiling":
        """Of a weight's gradient: as many buffers, with no indices to load before the tokens."""
        return self._replace(stages=self.stages // 2 + 1)


class Tilings(NamedTuple):
    up: Tiling
    back: Tiling  # through the down projection and the activation
    plain: Tiling  # the down projection, and the input's gradient
    short: Tiling  # the same where their sums are short
    # Where these gather, the indices and the tokens share the stages: 7 give 4 buffers of each. See `without_gather`.
    gate_up_gradient: Tiling
    down_gradient: Tiling

    def projecting(self, rows: Tensor) -> Tiling:
        """Up to 1024 bytes a row, finishing a tile takes so much of its time that another should multiply meanwhile."""
        return self.short if rows.shape[1] * rows.element_size() <= 1024 else self.plain


HOPPER = Tilings(
    up=Tiling(256, 64, 8, 4, 32, tma=True, persistent=1),
    back=Tiling(256, 64, 16, 4, 64, tma=True),
    plain=Tiling(256, 64, 8, 3, 256, tma=True, persistent=1),
    short=Tiling(128, 64, 4, 3, 64, tma=True, persistent=2),
    gate_up_gradient=Tiling(256, 64, 8, 5, 256, tma=True, persistent=1),
    down_gradient=Tiling(256, 64, 8, 5, 256, tma=True, persistent=1),
)
# Where I would leave the last tile of 256 columns a quarter empty or more.
HOPPER_NARROW = HOPPER._replace(
    back=Tiling(128, 64, 8, 3, 64, tma=True, registers=128), down_gradient=Tiling(128, 64, 4, 5, 128, tma=True)
)
# From I = 129 to 256, only two tiles share a token. It then comes from memory more often, and needs a longer pipeline.
HOPPER_FINE = HOPPER._replace(gate_up_gradient=Tiling(256, 64, 8, 7, 128, tma=True, persistent=1))
# From I = 1536 on, the copy costs less than the gather would.
HOPPER_WIDE = HOPPER._replace(
    gate_up_gradient=HOPPER.gate_up_gradient._replace(copies=True),
    down_gradient=HOPPER.down_gradient._replace(copies=True),
)
# Not for tuning: those kernels' layouts and barriers are written for these numbers. It has three groups of four warps.
SPECIALIZED = Tiling(256, TILE_ROWS, 4, 4, 64, registers=168, specialized=True)
HOPPER_FP8 = Tilings(*[SPECIALIZED] * 6)
# These fit the 99 KB of shared memory of the smallest supported GPU.
PORTABLE = Tilings(*(Tiling(128, 32, 8, stages, 32) for stages in (4, 4, 4, 4, 7, 7)))
PORTABLE_FP8 = Tilings(*(tiling._replace(depth=64) for tiling in PORTABLE))  # steps of the same bytes
FLOAT32 = Tilings(*[Tiling(64, 16, 8, 3, 32)] * 6)


def choose_tilings(gate_up: Tensor, down: Tensor, fp8: bool = False) -> Tilings:
    if down.dtype == torch.float32:
        return FLOAT32
    _, hidden, width = down.shape
    hopper = down.is_cuda and torch.cuda.get_device_properties(down.device).major == 9
    aligned = not any(number % 16 for number in (hidden, width, gate_up.data_ptr(), down.data_ptr()))
    if not hopper or not aligned or min(hidden, width) < LEAST_TUNED_WIDTH:
        return PORTABLE_FP8 if fp8 else PORTABLE
    if fp8:
        return HOPPER_FP8
    if width <= 128 or 256 < width <= 384:
        return HOPPER_NARROW
    return HOPPER_FINE if width <= 256 else HOPPER if width < 1536 else HOPPER_WIDE


def narrow_tiling(rank: int, dtype: torch.dtype) -> Tiling:
    """For the products that have an adapter's rank as their columns. They only stream their wide operand."""
    columns = 16 if rank <= 16 else 32 if rank <= 32 else 64
    return Tiling(columns, 16 if dtype == torch.float32 else 64, 4, 4, columns)


def multiprocessors(device: torch.device) -> int:
    """On a CPU, which only Triton's interpreter uses, 1: every persistent program then takes several tiles."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
