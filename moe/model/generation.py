"""Drawing tokens from a model, one at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from moe.errors import require
from moe.model.attention.attending import KeyValueCache
from moe.model.decoder import Decoder

# Some tokens, which follow those in the cache -> the logits [V] of the next one.
Predict = Callable[[list[int], KeyValueCache], Tensor]


class Sampling(NamedTuple):
    temperature: float  # 0 is greedy
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0


def predictor(decoder: Decoder, vocab_size: int) -> Predict:
    """Ids from `vocab_size` on pad the model's vocabulary, and are never drawn."""
    device = decoder.norm.weight.device
    return lambda tokens, cache: decoder(torch.tensor([tokens], device=device), cache=cache).logits[0, -1, :vocab_size]


@torch.inference_mode()
def generate(predict: Predict, prompt: Sequence[int], context: int | None, sampling: Sampling) -> Iterator[int]:
    """The tokens after `prompt`, without end. The model sees the last `context` of them."""
    tokens, cache = list(prompt), KeyValueCache()
    generator = torch.Generator().manual_seed(sampling.seed)
    while True:
        if context is not None and len(tokens) > context:  # every cached key has seen the token that now leaves
            tokens, cache = tokens[-context:], KeyValueCache()
        logits = predict(tokens[cache.length :], cache).cpu().double()
        require(logits.isfinite().all(), "The model's logits are not finite. Try a checkpoint from before it diverged.")
        tokens.append(_draw(logits, sampling, generator))
        yield tokens[-1]


def _draw(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    if sampling.temperature == 0:
        return int(logits.argmax())
    best, ids = logits.topk(min(sampling.top_k or len(logits), len(logits)))
    chances = ((best - best[0]) / sampling.temperature).softmax(0)  # shifted, so that a tiny one cannot overflow
    if sampling.top_p < 1:
        chances[chances.cumsum(0) - chances >= sampling.top_p] = 0
    return int(ids[torch.multinomial(chances, 1, generator=generator)])
