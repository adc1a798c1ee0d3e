"""The optimizer of a run, with one group of parameters for each role and kind."""

from collections import defaultdict
from typing import Any

import torch
from torch import nn

from moe.config.optim import OptimConfig
from moe.errors import require
from moe.model.roles import Described, described_parameters
from moe.registry import OPTIMIZERS
from moe.training.optim.adamw import AdamW
from moe.training.precision import MixedPrecision


def build_optimizer(
    model: nn.Module, config: OptimConfig, precision: MixedPrecision | None = None
) -> torch.optim.Optimizer:
    optimizer = OPTIMIZERS[config.name].function(parameter_groups(model, config), config)
    require(
        isinstance(optimizer, torch.optim.Optimizer),
        f"optim.name={config.name} must return a torch.optim.Optimizer, and returned {type(optimizer).__name__}.",
    )
    require(
        not config.lr_scale or all("role" in group for group in optimizer.param_groups),
        f"optim.lr_scale needs the groups that optim.name={config.name} was given, and it has made its own.",
    )
    if isinstance(optimizer, AdamW) and precision is not None:
        optimizer.dtype, optimizer.kernels, optimizer.copies = precision.dtype, precision.kernels, precision.copies
    return optimizer


def parameter_groups(model: nn.Module, config: OptimConfig) -> list[dict[str, Any]]:
    """Without the frozen ones. A group's `matrices` is how many each of its parameters stacks along the rows."""
    members: dict[tuple[str, int], list[Described]] = defaultdict(list)
    for each in described_parameters(model):
        if each.parameter.requires_grad:
            members[each.role, each.matrices].append(each)
    return [
        {
            "params": [each.parameter for each in described],
            "name": _group_name(role, matrices),
            "role": role,
            "matrices": matrices,
            "lr": config.lr * config.lr_scale.get(role, 1.0),
            "weight_decay": config.weight_decay if matrices and role != "embedding" else 0.0,
        }
        for (role, matrices), described in members.items()
    ]


def _group_name(role: str, matrices: int) -> str:
    if matrices == 1 or role == "norm":
        return role
    return f"{role}_stacked" if matrices else f"{role}_bias"
