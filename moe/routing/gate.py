"""The gate: one logit per token and expert."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Gate(nn.Linear):
    """[T, H] -> [T, E] in fp32 whatever the model's precision: bf16 logits would change which experts win."""

    def forward(self, hidden: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            return F.linear(hidden.float(), self.weight.float(), None if self.bias is None else self.bias.float())
