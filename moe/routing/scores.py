"""Score functions. Weights are computed from log-scores, where nothing underflows and no gradient is 0 / 0."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# Below this, softplus(x) equals exp(x) to fp32 precision.
_SOFTPLUS_IS_EXP = -20.0


class ScoreFunction(NamedTuple):
    """Two maps from logits [T, E] to [T, E]."""

    rank: Callable[[Tensor], Tensor]  # what top-k compares, and what the selection bias is added to
    log: Callable[[Tensor], Tensor]  # the logarithm of the scores


def _log_sqrtsoftplus(logits: Tensor) -> Tensor:
    log_softplus = F.softplus(logits.clamp(min=_SOFTPLUS_IS_EXP)).log()
    return 0.5 * torch.where(logits < _SOFTPLUS_IS_EXP, logits, log_softplus)


# These four are also in moe/kernels/router/scores.py. One added only here runs as plain PyTorch on a GPU too.
SCORE_FUNCTIONS = {
    "softmax": ScoreFunction(rank=lambda x: x.softmax(-1), log=lambda x: x.log_softmax(-1)),
    "topk_softmax": ScoreFunction(rank=lambda x: x, log=lambda x: x.log_softmax(-1)),
    "sigmoid": ScoreFunction(rank=torch.sigmoid, log=F.logsigmoid),
    "sqrtsoftplus": ScoreFunction(rank=lambda x: F.softplus(x).sqrt(), log=_log_sqrtsoftplus),
}
