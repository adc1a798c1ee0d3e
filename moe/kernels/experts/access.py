"""Reading and writing tiles: through Hopper's copy engine (TMA) where an operand allows it, else through pointers.

The host functions choose, by passing a descriptor or the tensor itself. The device functions take either.
"""

from typing import TypeAlias

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, to_ragged_indices
from triton.tools.tensor_descriptor import TensorDescriptor

from moe.kernels.experts.buffers import is_transposed

Operand: TypeAlias = Tensor | TensorDescriptor


def _aligned(tensor: Tensor) -> bool:
    size = tensor.element_size()
    return tensor.data_ptr() % 16 == 0 and all(stride * size % 16 == 0 for stride in tensor.stride()[:-1])


def rows_operand(rows: Tensor, height: int, width: int, tma: bool) -> Operand:
    """[R, N], for `load_rows` or `store_rows` in tiles of [height, width]."""
    return create_ragged_descriptor(rows, [height, width]) if tma and _aligned(rows) else rows


def matrices_operand(matrices: Tensor, height: int, width: int, tma: bool) -> Operand:
    """Contiguous [E, M, N], for `store_matrix` in tiles of [height, width]."""
    return TensorDescriptor.from_tensor(matrices, [1, height, width]) if tma and _aligned(matrices) else matrices


def weight_operand(weight: Tensor, columns: int, depth: int, paired: bool, tma: bool) -> Operand:
    """[E, out, in], for `load_weight`."""
    if is_transposed(weight):
        return matrices_operand(weight.mT, depth, columns, tma and not paired)
    if paired and tma and _aligned(weight):
        return TensorDescriptor.from_tensor(weight.view(2 * len(weight), -1, weight.shape[2]), [2, columns // 2, depth])
    return matrices_operand(weight, columns, depth, tma)


@triton.jit
def banded(job: int, down: int, across: int) -> tuple:
    """A job's place in a grid of tiles. Jobs run down a band of 8 before they move across, to share operands in L2."""
    top = job // (8 * across) * 8
    height = tl.minimum(down - top, 8)
    within = job - top * across
    return top + within % height, within // height


@triton.jit
def locate(job: int, tiles: tl.tensor, across: int, ROWS: tl.constexpr) -> tuple:
    """A job's expert, its first row, the expert's rows from there on, and its column tile."""
    record = tiles + 4 * (job // across)
    expert, start, count, first_tile = tl.load(record), tl.load(record + 1), tl.load(record + 2), tl.load(record + 3)
    tile_row, tile_column = banded(job - first_tile * across, tl.cdiv(count, ROWS), across)
    return expert, start + tile_row * ROWS, count - tile_row * ROWS, tile_column


@triton.jit
def load_rows(
    source: tl.tensor,
    first: int,
    count: int,
    column: int,
    width: int,
    stride: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """The tile whose corner is (first, column), with zeros past `count` rows and past column `width`."""
    if isinstance(source, tl.tensor_descriptor):
        base, end, row = to_ragged_indices(first, count, 0)
        tile = source.load([base, end, row, column]).reshape(ROWS, COLUMNS)
    else:
        rows, columns = tl.arange(0, ROWS)[:, None], column + tl.arange(0, COLUMNS)[None, :]
        corner = source + tl.cast(first, tl.int64) * stride
        tile = tl.load(corner + (rows * stride + columns), (rows < count) & (columns < width), other=0.0)
    return tile


@triton.jit
def store_rows(
    target: tl.tensor, first: int, count: int, column: int, width: int, stride: int, tile: tl.tensor
) -> None:
    if isinstance(target, tl.tensor_descriptor):
        base, end, row = to_ragged_indices(first, count, 0)
        target.store([base, end, row, column], tile.to(target.dtype).reshape(1, 1, tile.shape[0], tile.shape[1]))
    else:
        rows, columns = tl.arange(0, tile.shape[0])[:, None], column + tl.arange(0, tile.shape[1])[None, :]
        corner = target + tl.cast(first, tl.int64) * stride
        tl.store(corner + (rows * stride + columns), tile, (rows < count) & (columns < width))


@triton.jit
def store_matrix(
    target: tl.tensor, expert: int, top: int, column: int, height: int, width: int, tile: tl.tensor, ADD: tl.constexpr
) -> None:
    """Writes or adds a tile of one matrix in [E, height, width]."""
    if isinstance(target, tl.tensor_descriptor):
        block = tile.to(target.dtype).reshape(1, tile.shape[0], tile.shape[1])
        if ADD:  # the copy engine adds. Nothing else touches this tile, so the sum is repeatable.
            target.atomic_add([expert, top, column], block)
        else:
            target.store([expert, top, column], block)
    else:
        matrix = target + tl.cast(expert, tl.int64) * height * width
        if ADD:
            tile += load_rows(matrix, top, height - top, column, width, width, tile.shape[0], tile.shape[1])
        store_rows(matrix, top, height - top, column, width, width, tile)


@triton.jit
def load_halves(
    source: tl.tensor,
    first: int,
    count: int,
    column: int,
    width: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tuple:
    """The gate and up tiles of [R, 2I]. `column` and `width` count in one half."""
    if INTERLEAVED:
        both = load_rows(source, first, count, 2 * column, 2 * width, 2 * width, ROWS, 2 * COLUMNS)
        gate, up = both.reshape(ROWS, COLUMNS, 2).split()
    else:
        gate = load_rows(source, first, count, column, width, 2 * width, ROWS, COLUMNS)
        up = load_rows(source + width, first, count, column, width, 2 * width, ROWS, COLUMNS)
    return gate, up


@triton.jit
def store_halves(
    target: tl.tensor,
    first: int,
    count: int,
    column: int,
    width: int,
    gate: tl.tensor,
    up: tl.tensor,
    INTERLEAVED: tl.constexpr,
) -> None:
    if INTERLEAVED:
        both = tl.join(gate, up).reshape(gate.shape[0], 2 * gate.shape[1])
        store_rows(target, first, count, 2 * column, 2 * width, 2 * width, both)
    else:
        store_rows(target, first, count, column, width, 2 * width, gate)
        store_rows(target + width, first, count, column, width, 2 * width, up)


@triton.jit
def weight_outputs(column: int, outputs: int, COLUMNS: tl.constexpr, PAIRED: tl.constexpr) -> tuple:
    """The outputs of a weight that a tile covers, and which of them exist.

    A paired tile is COLUMNS / 2 gate outputs and then the matching up outputs, so that one product gives both.
    """
    if PAIRED:
        # Not `column // 2`: the compiler must see a multiple of the tile, or it loads one element at a time.
        within = column // COLUMNS * (COLUMNS // 2) + tl.arange(0, COLUMNS) % (COLUMNS // 2)
        indices = tl.arange(0, COLUMNS) // (COLUMNS // 2) * (outputs // 2) + within
        exists = within < outputs // 2
    else:
        indices = column + tl.arange(0, COLUMNS)
        exists = indices < outputs
    return indices, exists


@triton.jit
def load_weight(
    weight: tl.tensor,
    expert: int,
    column: int,
    step: int,
    outputs: int,
    inputs: int,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PAIRED: tl.constexpr,
) -> tl.tensor:
    """[DEPTH, COLUMNS] of one expert's [out, in], from input `step` and output `column`, with zeros past the edges."""
    if isinstance(weight, tl.tensor_descriptor):
        if TRANSPOSED:
            tile = weight.load([expert, step, column]).reshape(DEPTH, COLUMNS)
        elif PAIRED:
            tile = weight.load([2 * expert, column // 2, step]).reshape(COLUMNS, DEPTH).T
        else:
            tile = weight.load([expert, column, step]).reshape(COLUMNS, DEPTH).T
    else:
        columns, exists = weight_outputs(column, outputs, COLUMNS, PAIRED)
        steps = step + tl.arange(0, DEPTH)[:, None]
        offsets = steps * outputs + columns[None, :] if TRANSPOSED else steps + columns[None, :] * inputs
        matrix = weight + tl.cast(expert, tl.int64) * outputs * inputs
        tile = tl.load(matrix + offsets, (steps < inputs) & exists[None, :], other=0.0)
    return tile


@triton.jit
def halve(tile: tl.tensor) -> tuple:
    """The left and right halves of an accumulator. Each thread holds parts of both, so no data moves."""
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def strips(tile: tl.tensor, WIDTH: tl.constexpr) -> tuple:
    """An accumulator cut into strips of WIDTH columns: finishing one at a time saves registers and shared memory."""
    if tile.shape[1] <= WIDTH:
        parts = (tile,)
    else:
        left, right = halve(tile)
        parts = strips(left, WIDTH) + strips(right, WIDTH)
    return parts
