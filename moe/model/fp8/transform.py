"""The transform that turns a model's experts, and its MLPs that are wide enough, to FP8."""

import warnings

from torch import nn

from moe.experts.module import Experts
from moe.model.fp8.linear import Fp8Linear
from moe.model.mlp import MLP

NARROWEST_EXPERT = 512  # below this, memory traffic sets the time, and the casts add to it


def use_fp8(model: nn.Module, min_width: int) -> None:
    """A dense or shared MLP stays as it is unless both its widths are multiples of 16, and at least `min_width`.

    The kernel policy is to be applied afterwards, so that it reaches the new layers.
    """
    for module in list(model.modules()):
        if isinstance(module, Experts):
            module.fp8 = True
        elif isinstance(module, MLP) and is_wide_enough(module.down_proj.weight.shape, min_width):
            for name in ("gate_proj", "up_proj", "down_proj"):
                module.register_module(name, Fp8Linear(getattr(module, name)))


def is_wide_enough(widths: tuple[int, ...], min_width: int) -> bool:
    return all(width >= min_width and width % 16 == 0 for width in widths)


def warn_if_narrow(hidden: int, expert_width: int) -> None:
    if min(hidden, expert_width) < NARROWEST_EXPERT:
        warnings.warn(
            f"Experts of {hidden} x {expert_width} are too narrow to gain from FP8, which needs about "
            f"{NARROWEST_EXPERT} each way. They will round as in FP8, and may be slower than in bf16.",
            stacklevel=1,  # one location, so that a model of many layers warns once
        )
