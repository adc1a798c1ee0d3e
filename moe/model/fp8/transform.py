"""The transform that turns a model's experts, and its linear layers that are wide enough, to FP8."""

import warnings

from torch import nn

from moe.experts.module import Experts
from moe.model.fp8.linear import Fp8Linear
from moe.model.roles import modules_with_roles

NARROWEST_EXPERT = 512  # below this, memory traffic sets the time, and the casts add to it


def use_fp8(model: nn.Module, min_width: int, attention_projections: bool = False) -> None:
    """The linear layers are those of dense MLPs and shared experts, and on request of attention.

    The kernel policy is to be applied afterwards, so that it reaches the new layers.
    """
    roles = ("dense_mlp", "shared_experts", *["attention"] * attention_projections)
    for _, module, role in list(modules_with_roles(model)):
        if isinstance(module, Experts):
            module.fp8 = True
        for name, child in list(module.named_children()):
            if role in roles and isinstance(child, nn.Linear) and _gains(child, min_width):
                module.register_module(name, Fp8Linear(child))


def _gains(linear: nn.Linear, min_width: int) -> bool:
    return linear.bias is None and all(width >= min_width and width % 16 == 0 for width in linear.weight.shape)


def warn_if_narrow(hidden: int, expert_width: int) -> None:
    if min(hidden, expert_width) < NARROWEST_EXPERT:
        warnings.warn(
            f"Experts of {hidden} x {expert_width} are too narrow to gain from FP8, which needs about "
            f"{NARROWEST_EXPERT} each way. They will round as in FP8, and may be slower than in bf16.",
            stacklevel=1,  # one location, so that a model of many layers warns once
        )
