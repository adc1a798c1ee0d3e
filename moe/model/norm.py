"""The norm of blocks, heads and latents."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe.kernels.policy import FUSED


class RMSNorm(nn.RMSNorm):
    """Computes with its weight in the input's dtype, as it would under FSDP2's mixed precision."""

    role, kernels = "norm", FUSED

    def forward(self, hidden: Tensor) -> Tensor:
        weight = self.weight.to(hidden.dtype)
        with torch.autocast(hidden.device.type, enabled=False):
            if weight.requires_grad and self.kernels.passes(hidden):
                from moe.kernels.step.norm import FusedNorm

                return FusedNorm.apply(hidden, weight, self.eps)
            return F.rms_norm(hidden, self.normalized_shape, weight, self.eps)
