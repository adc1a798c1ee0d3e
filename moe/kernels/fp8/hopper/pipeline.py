"""What the products share. A program stays on its multiprocessor, and has three groups of four warps.

The first loads operands into a ring of stages. The other two each multiply half of a tile's rows, and write them out
while the next tile's operands arrive. Every group counts its steps as `turn`, across all its tiles.
"""

from typing import TypeAlias

import triton.language as tl
from torch import Tensor
from triton import JITFunction
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.tools.ragged_tma import create_ragged_descriptor

from moe.kernels.experts.buffers import TILE_ROWS
from moe.kernels.experts.tiling import SPECIALIZED, multiprocessors

ROWS, HALF_ROWS = gl.constexpr(TILE_ROWS), gl.constexpr(TILE_ROWS // 2)
COLUMNS, DEPTH = gl.constexpr(SPECIALIZED.columns), gl.constexpr(SPECIALIZED.depth)
STAGES, WARPS = gl.constexpr(SPECIALIZED.stages), gl.constexpr(SPECIALIZED.warps)
REGISTERS = gl.constexpr(224)  # of a group that multiplies; the one that loads gives up what that takes
SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [SPECIALIZED.warps, 1], [16, SPECIALIZED.columns, 32]))

Shared: TypeAlias = gl.shared_memory_descriptor


def rows_descriptor(rows: Tensor, height: int, width: int) -> TensorDescriptor:
    """[R, N], in tiles that stop at the end of an expert's rows."""
    ragged = create_ragged_descriptor(rows, [height, width])
    layout = gl.NVMMASharedLayout(128, 8 * rows.element_size(), len(ragged.shape))
    return TensorDescriptor(rows, ragged.shape, ragged.strides, ragged.block_shape, layout)


def matrices_descriptor(matrices: Tensor, height: int, width: int) -> TensorDescriptor:
    layout = gl.NVMMASharedLayout(128, 8 * matrices.element_size(), 3)
    return TensorDescriptor.from_tensor(matrices, [1, height, width], layout)


def launch(kernel: JITFunction, result: Tensor, *arguments: object) -> None:
    programs = multiprocessors(result.device)
    kernel[(programs,)](*arguments, num_warps=SPECIALIZED.warps, num_stages=1, maxnreg=SPECIALIZED.registers)


@gluon.jit
def buffers_for(descriptor: tma.tensor_descriptor, COUNT: gl.constexpr) -> Shared:
    shape: gl.constexpr = [COUNT] + descriptor.block_type.shape  # noqa: RUF005 (Triton cannot unpack)
    return gl.allocate_shared_memory(descriptor.dtype, shape, descriptor.layout)


@gluon.jit
def stage_barriers(ARRIVALS: gl.constexpr) -> Shared:
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(STAGES):
        mbarrier.init(barriers.index(i), ARRIVALS)
    return barriers


@gluon.jit
def wait_until_full(full: Shared, turn: int) -> int:
    """Returns the turn's stage."""
    stage = turn & (STAGES - 1)
    mbarrier.wait(full.index(stage), turn // STAGES & 1)
    return stage


@gluon.jit
def wait_until_empty(empty: Shared, turn: int) -> int:
    """For the round before, which a new barrier counts as over."""
    return wait_until_full(empty, turn + STAGES)


@gluon.jit
def matrix(buffer: Shared) -> Shared:
    """Without a descriptor's leading axes of length 1."""
    return buffer.reshape([buffer.shape[len(buffer.shape) - 2], buffer.shape[len(buffer.shape) - 1]])


@gluon.jit
def staged(strip: gl.tensor, outboxes: tl.tuple, INDEX: gl.constexpr, HALF: gl.constexpr) -> Shared:
    """Where the copy engine can read a tile's strip. Two buffers take turns, so that one fills while the other goes."""
    outbox = outboxes[INDEX % 2].index(HALF)
    tma.store_wait(1)
    matrix(outbox).store(strip)
    fence_async_shared()
    return outbox
