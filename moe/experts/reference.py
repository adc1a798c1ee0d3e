"""A plain loop over the experts: slow, and the oracle of every other backend."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe.experts.backend import Hints
from moe.experts.fp8 import emulation
from moe.experts.weights import ExpertWeights
from moe.registry import register_backend


@register_backend("reference", oracle=True, fp8=True)
@torch.compiler.disable  # every shape depends on the data
def compute(hidden: Tensor, expert_ids: Tensor, weights: Tensor, experts: ExpertWeights, hints: Hints) -> Tensor:
    def each(stacked: Tensor | None) -> list[Tensor | None]:
        return [None] * experts.num_experts if stacked is None else list(stacked.unbind())

    gate_up_biases, down_biases = each(experts.gate_up_bias), each(experts.down_bias)
    output = torch.zeros_like(hidden, dtype=weights.dtype)
    # Idle experts are not skipped: their gradients must be zeros, not None, or sharded ranks would wait for them.
    for expert, (gate_up, down) in enumerate(zip(experts.gate_up.unbind(), experts.down.unbind(), strict=True)):
        tokens, slots = torch.where(expert_ids == expert)
        gate_up_bias, down_bias = gate_up_biases[expert], down_biases[expert]
        routing_weights = weights[tokens, slots, None]
        if experts.fp8:
            inner = experts.activate(emulation.project_up(hidden[tokens], gate_up, gate_up_bias).float())
            rows = emulation.project_down(inner, down, down_bias, routing_weights)
        else:
            inner = experts.activate(F.linear(hidden[tokens], gate_up, gate_up_bias))
            rows = F.linear(inner, down, down_bias) * routing_weights
        output.index_add_(0, tokens, rows)
    return output.to(hidden.dtype)
