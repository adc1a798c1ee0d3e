"""One token's scores and weights, and their derivatives. Places that hold no expert have a logit of -inf."""

import triton
import triton.language as tl

# Below this, softplus(x) equals exp(x) to fp32 precision.
_SOFTPLUS_IS_EXP = tl.constexpr(-20.0)


@triton.jit
def softmax(values: tl.tensor) -> tuple:
    """The softmax, and logsumexp in two parts: their sum would lose the second if the first is large."""
    peak = tl.max(values, 0)
    powers = tl.exp(values - peak)
    total = tl.sum(powers, 0)
    return powers / total, peak, tl.log(total)


@triton.jit
def _sigmoid(logits: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(-logits))


@triton.jit
def _softplus(logits: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(logits))
    # log1p: 1 + small keeps only some of small's digits, and the ratio puts the others back.
    kept = (1.0 + small) - 1.0
    log1p = tl.where(kept == 0.0, small, tl.log(1.0 + small) * (small / tl.where(kept == 0.0, 1.0, kept)))
    return tl.maximum(logits, 0.0) + log1p


@triton.jit
def rank_scores(logits: tl.tensor, probabilities: tl.tensor, SCORE: tl.constexpr) -> tl.tensor:
    """What top-k compares. `probabilities` is the logits' softmax."""
    if SCORE == "softmax":
        ranks = probabilities
    elif SCORE == "topk_softmax":
        ranks = logits
    elif SCORE == "sigmoid":
        ranks = _sigmoid(logits)
    else:
        ranks = tl.sqrt_rn(_softplus(logits))
    return ranks


@triton.jit
def log_scores(logits: tl.tensor, peak: tl.tensor, log_total: tl.tensor, SCORE: tl.constexpr) -> tl.tensor:
    """Of any of a token's logits. `peak` and `log_total` come from the `softmax` of them all."""
    if SCORE == "sigmoid":
        logs = tl.minimum(logits, 0.0) - tl.log(1.0 + tl.exp(-tl.abs(logits)))
    elif SCORE == "sqrtsoftplus":
        logs = 0.5 * tl.where(logits < _SOFTPLUS_IS_EXP, logits, tl.log(_softplus(logits)))
    else:
        logs = (logits - peak) - log_total
    return logs


@triton.jit
def normalised_scores(logs: tl.tensor, probabilities: tl.tensor, SCORE: tl.constexpr) -> tl.tensor:
    if SCORE == "softmax" or SCORE == "topk_softmax":
        scores = probabilities
    else:
        scores, _, _ = softmax(logs)
    return scores


@triton.jit
def unscaled_weights(logs: tl.tensor, chosen: tl.tensor, RENORMALIZE: tl.constexpr) -> tl.tensor:
    """0 where `chosen` is false."""
    logs = tl.where(chosen, logs, float("-inf"))
    if RENORMALIZE:
        weights, _, _ = softmax(logs)
    else:
        weights = tl.exp(logs)
    return weights


@triton.jit
def logit_gradient(
    logits: tl.tensor,
    chosen: tl.tensor,
    grad_weights: tl.tensor,
    grad_scores: tl.tensor,
    grad_z: tl.tensor,
    scale: float,
    SCORE: tl.constexpr,
    RENORMALIZE: tl.constexpr,
) -> tl.tensor:
    """From the gradients of the weights and the normalised scores, both by expert, and of logsumexp squared."""
    probabilities, peak, log_total = softmax(logits)
    logs = log_scores(logits, peak, log_total, SCORE)

    weights = unscaled_weights(logs, chosen, RENORMALIZE)
    if RENORMALIZE:
        grad_weights -= tl.sum(weights * grad_weights, 0)
    scores = normalised_scores(logs, probabilities, SCORE)
    grad_logs = scale * weights * grad_weights + scores * (grad_scores - tl.sum(scores * grad_scores, 0))

    if SCORE == "sigmoid":
        grad = grad_logs * _sigmoid(-logits)
    elif SCORE == "sqrtsoftplus":
        grad = 0.5 * grad_logs * tl.where(logits < _SOFTPLUS_IS_EXP, 1.0, _sigmoid(logits) / _softplus(logits))
    else:
        grad = grad_logs - probabilities * tl.sum(grad_logs, 0)
    # A logit of +inf has a sigmoid but no logsumexp, which must not matter where there is no z-loss.
    return grad + tl.where(grad_z == 0.0, 0.0, 2.0 * grad_z * (peak + log_total) * probabilities)
