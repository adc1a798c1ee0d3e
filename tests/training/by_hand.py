"""A step whose inputs are the router's logits, for objectives small enough to work by hand."""

import torch

from moe.config.balance import BalanceConfig
from moe.data.stream import Batch
from moe.kernels.policy import PLAIN
from moe.model.decoder import DecoderOutput
from moe.model.head import head_losses
from moe.parallel.meshes import Groups
from moe.routing.choice import TokenRouting
from moe.routing.stats import RoutingStats
from moe.training.step.objective import Objective
from moe.training.step.runners import EagerStep
from moe.training.step.terms import CrossEntropy, balance_terms


def batch_of(logits, **fields):
    """One sequence."""
    inputs = torch.as_tensor(logits)[None]
    return Batch(inputs, torch.zeros(inputs.shape[:2], dtype=torch.long), **fields)


def run_step(routers, batches, backward=torch.Tensor.backward, predicts=False, step=1, steps_before=(), **balance):
    """With `predicts`, the inputs are the model's logits too. Otherwise there is no task loss."""

    def forward(batch, with_routing=False):
        mask = torch.ones_like(batch.targets, dtype=torch.bool) if batch.mask is None else batch.mask
        layers = [router(batch.inputs, mask) for router in routers]
        routings = [TokenRouting(*layer[:3], "softmax") for layer in layers] if with_routing else []
        logits = batch.inputs if predicts else batch.inputs[..., :1]
        losses = head_losses(logits, torch.eye(logits.shape[-1]), batch.targets, batch.counted, PLAIN)
        return DecoderOutput(logits, RoutingStats.stack([layer.stats for layer in layers]), routings, losses=(losses,))

    config, groups = BalanceConfig(**balance), Groups(peers=torch.distributed.group.WORLD)
    terms = [CrossEntropy(), *balance_terms(config, groups)]
    objective = Objective(terms, config, forward, backward, torch.device("cpu"), groups=groups)
    return [EagerStep()(objective, step, each) for each in (*steps_before, batches)][-1]
