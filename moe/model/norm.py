"""The norm of blocks, heads and latents."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class RMSNorm(nn.RMSNorm):
    """Computes with its weight in the input's dtype, as it would under FSDP2's mixed precision."""

    role = "norm"

    def forward(self, hidden: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            return F.rms_norm(hidden, self.normalized_shape, self.weight.to(hidden.dtype), self.eps)
