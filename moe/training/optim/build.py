"""The optimizer and its learning rate."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from moe.config.optim import OptimConfig
from moe.config.schema import Config
from moe.training.optim.muon import Muon
from moe.training.precision import CopyingAdamW, MixedPrecision


def build_optimizer(
    model: nn.Module, config: OptimConfig, dtype: torch.dtype = torch.float32, working: MixedPrecision | None = None
) -> torch.optim.Optimizer:
    """`dtype` is the one in which Muon orthogonalises. All state is fp32."""
    members: dict[tuple[bool, int | None], list[nn.Parameter]] = defaultdict(list)
    for name, parameter in model.named_parameters():
        members[_decays(name, parameter), muon_parts(name, parameter, config)].append(parameter)
    groups = [
        {"params": parameters, "weight_decay": config.weight_decay if decays else 0.0, "parts": parts}
        for (decays, parts), parameters in members.items()
    ]
    if config.name == "muon":
        return Muon(groups, config, dtype)
    settings: dict[str, Any] = {"lr": config.lr, "betas": tuple(config.betas), "eps": config.eps}
    if working is not None:
        return CopyingAdamW(groups, working.copies, **settings)
    return torch.optim.AdamW(groups, fused=True, **settings)


def guard_within_step(optimizer: torch.optim.Optimizer, divisor: Tensor, skip: Tensor) -> bool:
    """Has the next step divide the gradients as it reads them, and do nothing if `skip`. False if it cannot.

    Fused AdamW takes both as tensors, for loss scaling, and so does our Muon. That spares a host sync.
    """
    if divisor.device.type not in ("cpu", "cuda"):
        return False
    vars(optimizer).update(grad_scale=divisor, found_inf=skip.float())
    return True


def _decays(name: str, parameter: nn.Parameter) -> bool:
    return parameter.ndim >= 2 and not name.endswith("bias") and not name.startswith("embed_tokens")


def muon_parts(name: str, parameter: nn.Parameter, config: OptimConfig) -> int | None:
    """How many of Muon's matrices the parameter stacks along its rows, or None if AdamW updates it."""
    if config.name != "muon" or not _decays(name, parameter) or name.endswith(("lm_head.weight", "router.gate.weight")):
        return None
    return 2 if name.endswith("gate_up_proj") else 1


def learning_rate(step: int, config: Config) -> float:
    """At optimizer step `step`, from 1. The step is the schedule's whole state."""
    optim = config.optim
    if step <= optim.warmup_steps:
        return optim.lr * step / optim.warmup_steps
    span = max(1, (optim.decay_steps or config.trainer.max_steps) - optim.warmup_steps)
    cosine = (1 + math.cos(math.pi * min(1, (step - optim.warmup_steps) / span))) / 2
    return optim.lr * (optim.min_lr_ratio + (1 - optim.min_lr_ratio) * cosine)
