"""The routed experts of one layer."""

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType

import torch
from torch import Tensor, nn

from moe.config.layer import BackendConfig, MoEConfig
from moe.experts.activations import Activation
from moe.experts.backend import (
    NO_HINTS,
    Hints,
    Workload,
    choose_backend,
    compute_dtype,
    run_experts,
)
from moe.experts.weights import ExpertWeights
from moe.kernels.experts.buffers import Factors
from moe.kernels.policy import FUSED
from moe.parallel.dtensor import to_local
from moe.registry import BACKENDS


class Experts(nn.Module):
    role = "experts"
    matrices: Mapping[str, int] = MappingProxyType(
        {"gate_up_proj": 2, "down_proj": 1}
    )  # stacked along an expert's rows
    gradient_sums = NO_HINTS.gradient_sums  # a trainer sets them for the length of a step
    fp8, kernels = False, FUSED  # set by `moe.model.fp8.transform`; the policy is for the weights' casts
    casts = NO_HINTS.casts  # `KeptCasts` sets them for the length of a step
    lora_scale: float | None = None  # set by `moe.model.lora.adapters`, with the four factors

    def __init__(self, hidden: int, width: int, config: MoEConfig, backend: BackendConfig) -> None:
        super().__init__()
        count = config.num_experts
        self.hidden, self.width, self.backend = hidden, width, backend.name
        self.fuse_permute = backend.permute_fusion != "false"
        self.activation = Activation(config.activation, config.activation_limit)
        self.gate_up_proj = nn.Parameter(torch.empty(count, 2 * width, hidden))
        self.down_proj = nn.Parameter(torch.empty(count, hidden, width))
        self.gate_up_proj_bias = nn.Parameter(torch.empty(count, 2 * width)) if config.linear_bias else None
        self.down_proj_bias = nn.Parameter(torch.empty(count, hidden)) if config.linear_bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            bound = parameter.shape[-1] ** -0.5 if parameter.ndim == 3 else 0.0  # nn.Linear's for the matrices
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, hidden: Tensor, expert_ids: Tensor, weights: Tensor, hints: Hints) -> Tensor:
        # Chosen per call, because a module learns its device and precision only from its input.
        activation, dtype = self.activation, compute_dtype(hidden)
        name = _choose(self.backend, hidden.device, dtype, activation.name, self.hidden, self.width, self.fp8)
        tensors = self.gate_up_proj, self.down_proj, self.gate_up_proj_bias, self.down_proj_bias
        experts = ExpertWeights(*tensors, activation=activation, fp8=self.fp8)
        if self.lora_scale is not None:
            experts = replace(experts, factors=self._factors(self.lora_scale))
            if not BACKENDS[name].adapters:
                experts = experts.prepared(dtype).merged()
        hints = Hints(hints.max_slots, hints.capacity, self.fuse_permute, self.gradient_sums, self.casts)
        return run_experts(BACKENDS[name].function, hidden, expert_ids, weights, experts, hints)

    def _factors(self, scale: float) -> Factors:
        a, b = (
            [to_local(getattr(self, f"{matrix}_lora_{side}")) for matrix in ("gate_up_proj", "down_proj")]
            for side in "ab"
        )
        return Factors(a[0], b[0] * scale, a[1], b[1] * scale)

    def extra_repr(self) -> str:
        precision = ", fp8" if self.fp8 else ""
        return f"{len(self.down_proj)} x {self.width}, {self.activation.name}, backend={self.backend}{precision}"


@torch.compiler.assume_constant_result
def _choose(
    name: str, device: torch.device, dtype: torch.dtype, activation: str, hidden: int, width: int, fp8: bool
) -> str:
    return choose_backend(name, Workload(device, dtype, Activation(activation), hidden, width, fp8))[0]
