"""The gate: one logit per token and expert."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe.kernels.gate.operators import fused_gate
from moe.kernels.policy import FUSED
from moe.kernels.pypto_gate import gate_logits


class Gate(nn.Linear):
    """[T, H] -> [T, E] in fp32 whatever the model's precision: bf16 logits would change which experts win."""

    kernels = FUSED

    def __init__(self, hidden: int, num_experts: int, bias: bool = True, kernel: str = "matmul") -> None:
        super().__init__(hidden, num_experts, bias)
        self.kernel = kernel

    def forward(self, hidden: Tensor) -> Tensor:
        if self.kernel == "matmul" and hidden.ndim == 2 and self.kernels.products(hidden):
            logits = fused_gate(hidden, self.weight.float())
        else:
            product = gate_logits if self.kernel == "pypto" else F.linear
            with torch.autocast(hidden.device.type, enabled=False):
                logits = product(hidden.float(), self.weight.float())
        return logits if self.bias is None else logits + self.bias.float()
