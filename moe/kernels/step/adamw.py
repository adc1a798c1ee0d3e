"""AdamW's update of one contiguous fp32 weight. The same pass clips the gradient and rounds the weight into a copy."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe.kernels.support import cdiv

_BLOCK = 1024


def update(
    weight: Tensor, copy: Tensor, grad: Tensor, mean: Tensor, square: Tensor, scalars: Tensor, group: Any
) -> None:
    """`group` has torch.optim.AdamW's settings. The fp32 `scalars` [4] are on the device, so that the host need not
    know them: whether to skip the step, the gradient's divisor, and the two moments' bias corrections.
    """
    rate, (first, second) = float(group["lr"]), group["betas"]
    with torch.cuda.device_of(weight):
        _update[(cdiv(weight.numel(), _BLOCK),)](
            weight, copy, grad, mean, square, scalars, weight.numel(),
            rate, rate * group["weight_decay"], 1.0 - first, 1.0 - second, float(group["eps"]), _BLOCK,
        )  # fmt: skip


@triton.jit
def _update(
    weights: tl.tensor,
    copies: tl.tensor,
    grads: tl.tensor,
    means: tl.tensor,
    squares: tl.tensor,
    scalars: tl.tensor,
    size: int,
    rate: float,
    decay: float,
    mean_share: float,
    square_share: float,
    eps: float,
    BLOCK: tl.constexpr,
) -> None:
    if tl.load(scalars) == 0:
        places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        inside = places < size
        grad = tl.load(grads + places, inside, other=0.0).to(tl.float32) / tl.load(scalars + 1)
        mean, square = tl.load(means + places, inside, other=0.0), tl.load(squares + places, inside, other=0.0)
        weight = tl.load(weights + places, inside, other=0.0)
        mean += mean_share * (grad - mean)
        square += square_share * (grad * grad - square)
        spread = tl.sqrt_rn(square / tl.load(scalars + 3)) + eps
        weight -= decay * weight + rate / tl.load(scalars + 2) * mean / spread
        tl.store(means + places, mean, inside)
        tl.store(squares + places, square, inside)
        tl.store(weights + places, weight, inside)
        tl.store(copies + places, weight, inside)
