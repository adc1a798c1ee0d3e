"""The two formats in which MoE models are released below 16 bits. Each stores a tensor as values and their scales."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from moe.errors import UserError, require

Shape = tuple[int, ...]
_REMEDY = "We read block-wise fp8 and mxfp4; otherwise use a bf16, fp16 or fp32 copy of the model."


@dataclass(frozen=True)
class BlockFp8:
    """E4M3 values [..., rows, columns], with a scale for each block. The last block of an axis may be short."""

    block: tuple[int, int]
    suffixes: ClassVar = ("", "_scale_inv")
    dtypes: ClassVar = (("F8_E4M3",), ("F32", "BF16", "F16", "F8_E8M0", "U8"))

    def shape(self, values: Shape, scales: Shape) -> Shape | None:
        """Of the tensor that they make, if they fit each other."""
        grid = (math.ceil(size / step) for size, step in zip(values[-2:], self.block, strict=False))
        return values if len(values) > 1 and scales == (*values[:-2], *grid) else None

    def decode(self, values: Tensor, scales: Tensor) -> Tensor:
        """One matrix, in fp32."""
        scales = _power_of_two(scales) if scales.dtype == torch.uint8 else scales.float()
        rows, columns = (torch.arange(size) // step for size, step in zip(values.shape, self.block, strict=True))
        return values.float().mul_(scales[:, columns][rows])


class Mxfp4:
    """Bytes [E, out, in / 32, 16] of two E2M1 values each, with an exponent for every 32. They make [E, in, out]."""

    suffixes = ("_blocks", "_scales")
    dtypes = (("U8",), ("U8",))

    def shape(self, values: Shape, scales: Shape) -> Shape | None:
        return (values[0], values[2] * 32, values[1]) if len(values) == 4 and values == (*scales, 16) else None

    def decode(self, values: Tensor, scales: Tensor) -> Tensor:
        """One matrix, in bf16, which holds it exactly."""
        magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        codes = torch.stack([values & 15, values >> 4], -1).flatten(-2)
        decoded = torch.cat([magnitudes, -magnitudes])[codes.int()] * _power_of_two(scales)[..., None]
        return decoded.flatten(-2).bfloat16().mT


def read_quantization(config: Any) -> BlockFp8 | Mxfp4 | None:
    """`config` is the `quantization_config` of a config.json."""
    if not config:
        return None
    method = config.get("quant_method") if isinstance(config, dict) else config
    if method == "mxfp4":
        return Mxfp4()
    if method != "fp8" or not isinstance(config, dict):
        raise UserError(f"it is quantised with quant_method={str(method)[:60]}. {_REMEDY}")
    block = config.get("weight_block_size", [128, 128])
    require(
        isinstance(block, list) and len(block) == 2 and all(type(size) is int and 0 < size < 2**31 for size in block),
        f"it is quantised to fp8 with weight_block_size={str(block)[:60]}. {_REMEDY}",
    )
    return BlockFp8((block[0], block[1]))


def _power_of_two(exponents: Tensor) -> Tensor:
    return (exponents.float() - 127).exp2()
