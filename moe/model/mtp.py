"""Multi-token prediction, as in DeepSeek-V3: depth d reads token i + d at position i, and predicts the one after it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe.config.model import Architecture
from moe.model.block import Block
from moe.model.norm import RMSNorm
from moe.model.roles import with_role


class MtpLayer(nn.Module):
    """The weights of one depth. The decoder runs `join`, `block` and `norm` in turn, and then its own head."""

    def __init__(self, config: Architecture, index: int) -> None:
        super().__init__()
        hidden, eps = config.model.hidden, config.model.norm_eps
        self.enorm, self.hnorm = RMSNorm(hidden, eps), RMSNorm(hidden, eps)
        self.eh_proj = with_role("dense_mlp", nn.Linear(2 * hidden, hidden, bias=False))
        self.block = Block(config, index)
        self.norm = RMSNorm(hidden, eps)

    def join(self, embedded: Tensor, hidden: Tensor) -> Tensor:
        """The embedding comes first, as in the released weights and unlike the paper."""
        return self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(hidden)], -1))


def ahead(by_token: Tensor, depth: int, documents: Tensor | None) -> Tensor:
    """[B, S, ...] -> that of the token `depth` places later, and zero where the sequence or document has ended."""
    later = _shifted(by_token, depth)
    if documents is None:
        return later
    ended = _shifted(documents, depth) != documents
    return later.masked_fill(ended.view(*ended.shape, *[1] * (later.ndim - 2)), 0)


def _shifted(by_token: Tensor, depth: int) -> Tensor:
    return F.pad(by_token, (*[0, 0] * (by_token.ndim - 2), 0, depth))[:, depth:]
