"""The experts' weights, as a backend receives them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from moe.experts.activations import Activation
from moe.kernels.experts.buffers import Factors
from moe.parallel.dtensor import to_local


@dataclass(frozen=True)
class ExpertWeights:
    gate_up: Tensor  # [E, 2I, H]
    down: Tensor  # [E, H, I]
    gate_up_bias: Tensor | None = None  # [E, 2I]
    down_bias: Tensor | None = None  # [E, H]
    activation: Activation = field(kw_only=True)
    interleaved: bool = False  # gate and up rows alternate; otherwise all the gate rows come first
    transposed: bool = False  # the two matrices come as [E, H, 2I] and [E, I, H]
    # All of `activate`, for weights from another library. Only for backends that call it; name the activation "custom".
    custom: Callable[[Tensor], Tensor] | None = None
    # LoRA's, beside frozen matrices. Only a backend that was registered with `adapters=True` receives any.
    factors: Factors | None = None
    # Whether to multiply as `moe.experts.fp8.emulation` does. Only for a backend that was registered with `fp8=True`.
    fp8: bool = False

    @property
    def num_experts(self) -> int:
        return self.gate_up.shape[0]

    def prepared(self, dtype: torch.dtype) -> "ExpertWeights":
        """This rank's experts as plain tensors of `dtype`, viewed as not transposed."""

        def matrix(tensor: Tensor) -> Tensor:
            local = to_local(tensor).to(dtype)
            return local.mT if self.transposed else local

        def bias(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else to_local(tensor).to(dtype)

        return replace(
            self,
            gate_up=matrix(self.gate_up),
            down=matrix(self.down),
            gate_up_bias=bias(self.gate_up_bias),
            down_bias=bias(self.down_bias),
            transposed=False,
            factors=self.factors and Factors._make(to_local(factor).to(dtype) for factor in self.factors),
        )

    def merged(self) -> "ExpertWeights":
        """Prepared weights, with their factors' products added to the matrices."""
        if (factors := self.factors) is None:
            return self
        gate_up = torch.baddbmm(self.gate_up, factors.gate_up_b, factors.gate_up_a)
        return replace(
            self, gate_up=gate_up, down=torch.baddbmm(self.down, factors.down_b, factors.down_a), factors=None
        )

    def activate(self, pre_activation: Tensor) -> Tensor:
        """[..., 2I] -> [..., I]"""
        if self.custom is not None:
            return self.custom(pre_activation)
        if self.interleaved:
            return self.activation(*pre_activation.unflatten(-1, (-1, 2)).unbind(-1))
        return self.activation(*pre_activation.chunk(2, dim=-1))
