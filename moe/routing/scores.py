"""Score functions. Weights are computed from log-scores, where nothing underflows and no gradient is 0 / 0."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from moe.registry import SCORES, register_score

# Below this, softplus(x) equals exp(x) to fp32 precision.
_SOFTPLUS_IS_EXP = -20.0
# A plug-in's score may underflow to 0. The square of this floor is still a normal number, as a gradient needs.
_LEAST_SCORE = 1e-18

_log_softmax = functools.partial(torch.log_softmax, dim=-1)


def ranks(name: str, logits: Tensor) -> Tensor:
    """What the selection compares, and what the selection bias is added to."""
    score = SCORES[name]
    return (score.rank or score.function)(logits)


def log_scores(name: str, logits: Tensor) -> Tensor:
    score = SCORES[name]
    return score.function(logits).clamp(min=_LEAST_SCORE).log() if score.log is None else score.log(logits)


def _log_sqrtsoftplus(logits: Tensor) -> Tensor:
    log_softplus = F.softplus(logits.clamp(min=_SOFTPLUS_IS_EXP)).log()
    return 0.5 * torch.where(logits < _SOFTPLUS_IS_EXP, logits, log_softplus)


@register_score("topk_softmax", log=_log_softmax, rank=lambda logits: logits, capturable=True)
@register_score("softmax", log=_log_softmax, capturable=True)
def softmax(logits: Tensor) -> Tensor:
    return logits.softmax(-1)


@register_score("sigmoid", log=F.logsigmoid, capturable=True)
def sigmoid(logits: Tensor) -> Tensor:
    return logits.sigmoid()


@register_score("sqrtsoftplus", log=_log_sqrtsoftplus, capturable=True)
def sqrtsoftplus(logits: Tensor) -> Tensor:
    return F.softplus(logits).sqrt()
