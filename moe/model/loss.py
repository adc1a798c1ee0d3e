"""The language-model loss."""

import torch.nn.functional as F
from torch import Tensor


def cross_entropy_sum(logits: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
    """Nats summed over the real tokens, in fp32. A sum, so that batches of any size can be added and divided once."""
    losses = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
    return losses.masked_fill(~mask.flatten(), 0).sum()
