"""Drawing tokens from a model, one at a time. There is no key-value cache: this is a check, not a server."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from moe.errors import require


@torch.inference_mode()
def generate(
    model: Callable[[Tensor], Tensor],
    prompt: Sequence[int],
    *,
    context: int | None,
    vocab_size: int,
    temperature: float,
    top_k: int | None,
    seed: int,
) -> Iterator[int]:
    """The tokens after `prompt`, without end. `model` maps ids [B, S] to logits [B, S, V].

    It sees the last `context` tokens. Ids from `vocab_size` on pad the model's vocabulary, and are never drawn.
    """
    tokens, generator = list(prompt), torch.Generator().manual_seed(seed)
    while True:
        window = tokens if context is None else tokens[-context:]
        logits = model(torch.tensor([window]))[0, -1, :vocab_size].double()
        require(logits.isfinite().all(), "The model's logits are not finite. Try a checkpoint from before it diverged.")
        if temperature == 0:
            token = logits.argmax()
        else:
            best, ids = logits.topk(min(top_k or len(logits), len(logits)))
            # Shifted first, so that a tiny temperature cannot overflow.
            token = ids[torch.multinomial(((best - best[0]) / temperature).softmax(0), 1, generator=generator)]
        tokens.append(int(token))
        yield tokens[-1]
