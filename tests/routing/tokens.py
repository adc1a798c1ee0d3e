"""Routing problems small enough to work by hand."""

import math

import torch

from moe import RouterConfig, TopKConfig
from moe.routing.router import Router

# Logits whose softmax is (0.75, 0.25) and (0.25, 0.75).
A, B = [math.log(3), 0.0], [0.0, math.log(3)]


def plain_router(num_experts=2, topk=None, **config):
    """Its gate is the identity, so that its input is its logits."""
    settings = RouterConfig(**{"renormalize": False, **config})
    router = Router(num_experts, num_experts, settings, topk or TopKConfig(k=1))
    torch.nn.init.eye_(router.gate.weight)
    return router


def route(router, logits, mask=None):
    """`logits` is one sequence [S, E] or several [B, S, E]."""
    logits = torch.as_tensor(logits)
    logits = logits if logits.ndim == 3 else logits[None]
    mask = torch.ones(logits.shape[:2]) if mask is None else torch.as_tensor(mask).view(logits.shape[:2])
    return router(logits, mask.to(logits.device, torch.bool))
