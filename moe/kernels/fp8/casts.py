"""The passes that find each row's scale and round it to E4M3."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe.kernels.fp8.buffers import Scaled, unpack
from moe.kernels.support import cdiv


def cast_rows(rows: Tensor) -> Scaled:
    result, width = Scaled.empty_like(rows), rows.shape[-1]
    if _is_transposed(rows):
        _fill_columns(result, rows.mT)
    elif count := rows.numel() // width:
        columns = 1 << (width - 1).bit_length()
        height, warps = max(4096 // columns, 1), min(max(columns // 1024, 4), 16)
        _cast_rows[(cdiv(count, height),)](
            rows.contiguous(), result.values, result.scales, count, width, height, columns,
            num_warps=warps, num_stages=1,
        )  # fmt: skip
    return result


def cast_weight(weight: Tensor, casts: Tensor | None, transposed: bool = False) -> Scaled:
    """[..., out, in] or its transpose: from its kept `casts` if it has any, and otherwise cast now."""
    if casts is not None:
        return unpack(casts, weight, transposed)
    return cast_rows(weight.mT if transposed else weight)


def fill_casts(casts: Tensor, weight: Tensor) -> None:
    plain, transposed = unpack(casts, weight, transposed=False), unpack(casts, weight, transposed=True)
    with torch.cuda.device_of(weight):
        if _is_transposed(weight):
            _fill_columns(plain, weight.mT, also_rows=transposed)
        else:
            _fill_columns(transposed, weight.contiguous(), also_rows=plain)


def _is_transposed(tensor: Tensor) -> bool:
    return not tensor.is_contiguous() and tensor.mT.is_contiguous()


def _fill_columns(result: Scaled, source: Tensor, also_rows: Scaled | None = None) -> None:
    height, width = source.shape[-2:]
    # Few columns to a program, so that all which run at once share few matrices, and those stay in L2.
    rows, columns = (512, 32) if height <= 512 else (1024, 16)
    whole = 1 << (width - 1).bit_length()
    row_results = (also_rows.values, also_rows.scales) if also_rows else (None, None)
    registers = 64 if whole <= 8192 else None  # two programs on a multiprocessor are worth a few spills
    _cast_columns[cdiv(width, columns), source.numel() // (height * width)](
        source, result.values, result.scales, *row_results, height, width, rows, columns, max(16384 // whole, 1), whole,
        num_warps=16, num_stages=1, maxnreg=registers,
    )  # fmt: skip


@triton.jit
def magnitudes(tile: tl.tensor) -> tl.tensor:
    """Of fp32 values, as their bits, which sort alike. A maximum of these keeps a NaN, and one of floats would not."""
    return tile.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def scales_for(largest: tl.tensor) -> tuple:
    """For rows of those largest `magnitudes`: the scales, and their inverses."""
    # 448 is 1.75 * 2^8, and the addend carries into the exponent where the mantissa is above 1.75. Zeros get 2^-100.
    exponents = tl.maximum(((tl.minimum(largest, 0x7F800000) + 0x1FFFFF) >> 23) - 8, 127 - 100)
    # The conversion saturates, so an infinity would come out finite and hide that the run has diverged.
    scales = tl.where(largest < 0x7F800000, exponents << 23, 0x7FC00000)
    return scales.to(tl.float32, bitcast=True), ((254 - exponents) << 23).to(tl.float32, bitcast=True)


@triton.jit
def woven(parts: tl.tuple) -> tl.tensor:
    """A tile's transpose, from those of its rows 4n, 4n + 1, 4n + 2 and 4n + 3.

    Loaded apart, four rows in a run belong to one thread, so that the transpose moves words and not single bytes.
    """
    return tl.interleave(tl.interleave(parts[0], parts[2]), tl.interleave(parts[1], parts[3]))


@triton.jit(do_not_specialize=["count"])
def _cast_rows(
    source: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    count: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    _cast_whole(source, values, scales, tl.program_id(0).to(tl.int64) * ROWS, count, WIDTH, ROWS, COLUMNS)


@triton.jit
def _cast_whole(
    source: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    first: int,
    end: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """It holds whole rows, and so reads them once."""
    rows, columns = first + tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
    places, inside = rows[:, None] * WIDTH + columns, (rows < end)[:, None] & (columns < WIDTH)
    tile = tl.load(source + places, inside, other=0.0).to(tl.float32)
    scale, inverse = scales_for(tl.max(magnitudes(tile), 1))
    tl.store(values + places, (tile * inverse[:, None]).to(tl.float8e4nv), inside)
    tl.store(scales + rows, scale, rows < end)


@triton.jit
def _cast_columns(
    source: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    row_values: tl.tensor,
    row_scales: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WHOLE_ROWS: tl.constexpr,
    WHOLE_COLUMNS: tl.constexpr,
) -> None:
    """[E, HEIGHT, WIDTH] -> [E, WIDTH, HEIGHT]. A program reads its columns twice: for their scales, and to cast.

    With `row_values`, a matrix's programs first cast its rows between them, which also brings it into the cache.
    """
    index, columns = tl.program_id(1).to(tl.int64), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    matrix, targets = source + index * HEIGHT * WIDTH, values + index * HEIGHT * WIDTH + columns[:, None] * HEIGHT

    if row_values is not None:
        for row in range(tl.program_id(0) * WHOLE_ROWS, HEIGHT, tl.num_programs(0) * WHOLE_ROWS):
            first, end = index * HEIGHT + row, (index + 1) * HEIGHT
            _cast_whole(source, row_values, row_scales, first, end, WIDTH, WHOLE_ROWS, WHOLE_COLUMNS)

    largest = tl.zeros((ROWS, COLUMNS), tl.int32)
    for top in range(0, HEIGHT, ROWS):
        largest = tl.maximum(largest, magnitudes(_load(matrix, top + tl.arange(0, ROWS), columns, HEIGHT, WIDTH)))
    scale, inverse = scales_for(tl.max(largest, 0))
    tl.store(scales + index * WIDTH + columns, scale, columns < WIDTH)

    for done in range(0, HEIGHT, 2 * ROWS):
        top = (HEIGHT - 1) // (2 * ROWS) * (2 * ROWS) - done  # the last rows first, which are still in the cache
        firsts = top + 4 * tl.arange(0, ROWS // 2)
        parts = ()  # type: tuple
        for i in tl.static_range(4):
            parts += ((_load(matrix, firsts + i, columns, HEIGHT, WIDTH) * inverse[None, :]).to(tl.float8e4nv).T,)
        tile = woven(parts)
        rows = top + tl.arange(0, 2 * ROWS)[None, :]
        tl.store(targets + rows, tile, (columns < WIDTH)[:, None] & (rows < HEIGHT))


@triton.jit
def _load(matrix: tl.tensor, rows: tl.tensor, columns: tl.tensor, height: int, width: int) -> tl.tensor:
    inside = (rows < height)[:, None] & (columns < width)[None, :]
    return tl.load(matrix + rows[:, None] * width + columns[None, :], inside, other=0.0).to(tl.float32)
