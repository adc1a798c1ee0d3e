"""The optimizer and its learning rate."""

import math

import torch
from torch import nn

from moe.config.optim import OptimConfig
from moe.config.schema import Config


def build_optimizer(model: nn.Module, config: OptimConfig) -> torch.optim.Optimizer:
    decayed: list[nn.Parameter] = []
    others: list[nn.Parameter] = []
    for name, parameter in model.named_parameters():
        is_matrix = parameter.ndim >= 2 and not name.endswith("bias") and not name.startswith("embed_tokens")
        (decayed if is_matrix else others).append(parameter)
    groups = [{"params": decayed, "weight_decay": config.weight_decay}, {"params": others, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr=config.lr, betas=(config.betas[0], config.betas[1]), eps=config.eps, fused=True)


def learning_rate(step: int, config: Config) -> float:
    """At optimizer step `step`, from 1. The step is the schedule's whole state."""
    optim = config.optim
    if step <= optim.warmup_steps:
        return optim.lr * step / optim.warmup_steps
    span = max(1, (optim.decay_steps or config.trainer.max_steps) - optim.warmup_steps)
    cosine = (1 + math.cos(math.pi * min(1, (step - optim.warmup_steps) / span))) / 2
    return optim.lr * (optim.min_lr_ratio + (1 - optim.min_lr_ratio) * cosine)
