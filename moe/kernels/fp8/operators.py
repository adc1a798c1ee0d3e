"""A dense product in FP8 as a `torch.library` operator. Triton is imported when it first runs."""

import torch
from torch import Tensor

from moe.internals import scaled_mm


@torch.library.custom_op("moe::fp8_product", mutates_args=())
def fp8_product(rows: Tensor, weight: Tensor, casts: Tensor | None, transposed: bool) -> Tensor:
    """bf16 [R, in] by [out, in] -> [R, out], or if `transposed` [R, out] -> [R, in]. 16 must divide both widths."""
    from moe.kernels.fp8.casts import cast_rows, cast_weight

    if len(rows) == 0:
        return _empty_result(rows, weight, casts, transposed)
    with torch.cuda.device_of(rows):
        left, right = cast_rows(rows), cast_weight(weight, casts, transposed)
    scales = left.scales.view(-1, 1), right.scales.view(1, -1)
    return scaled_mm(left.values, right.values.T, *scales, out_dtype=rows.dtype, use_fast_accum=True)


@fp8_product.register_fake
def _empty_result(rows: Tensor, weight: Tensor, casts: Tensor | None, transposed: bool) -> Tensor:
    return rows.new_empty(rows.shape[0], weight.shape[1 if transposed else 0])
