"""Which keys a query sees, and the softmax over them, for every kind of attention.

Spans [2, B, S] say it: the first key that each query sees, and the end of the queries that see each key.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe.kernels.attention.flash import flash_attend
from moe.kernels.attention.operators import attend_within
from moe.kernels.policy import KernelPolicy


class KeyValueCache:
    """Every layer's keys and values of the tokens so far, so that generation computes each token once."""

    def __init__(self) -> None:
        self._layers: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    @property
    def length(self) -> int:
        return next((key.shape[1] for key, _ in self._layers.values()), 0)

    def extend(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Each [B, S, heads, size]. Returns all that it now holds for that layer."""
        if earlier := self._layers.get(layer):
            key, value = torch.cat([earlier[0], key], 1), torch.cat([earlier[1], value], 1)
        self._layers[layer] = key, value
        return key, value


def document_spans(documents: Tensor) -> Tensor:
    """From each token's document [B, S], in rising order."""
    documents = documents.contiguous()
    return torch.stack([torch.searchsorted(documents, documents, out_int32=True, right=end) for end in (False, True)])


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: Tensor | None,
    kernels: KernelPolicy,
    scale: float | None = None,
    *,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Each [B, S, heads, size] -> [B, S, heads * size]. The keys may begin with cached ones, before the first query.

    Without `spans` and `window`, a query sees all the keys up to its own. `sinks` [heads] are logits without a value.
    """
    cached, length = key.shape[1] - query.shape[1], key.shape[1]
    window = None if window is None or window >= length else window
    if spans is None and (cached or window or sinks is not None):
        spans = document_spans(key.new_zeros(key.shape[:2], dtype=torch.int32))
    if spans is None and kernels.flash:
        return flash_attend(query, key, value, scale).flatten(2)
    if spans is None:
        return _softmax_attention(query, key, value, None, scale)
    if window:
        own = torch.arange(length, device=key.device, dtype=torch.int32)
        spans = torch.stack([spans[0].maximum(own - window + 1), spans[1].minimum(own + window)])
    if not cached and kernels.documents(query, value):
        return attend_within(query, key, value, spans, scale or query.shape[-1] ** -0.5, sinks).flatten(2)

    visible = (torch.arange(length, device=key.device) >= spans[0, :, None, cached:, None]).tril(cached)
    if sinks is None:
        return _softmax_attention(query, key, value, visible, scale)
    # One more key and value of zeros, whose logit is all in the mask.
    key, value = (F.pad(each, (0, 0, 0, 0, 0, 1)) for each in (key, value))
    bias = F.pad(torch.where(visible, 0, -torch.inf), (0, 1)) + F.pad(sinks[:, None, None], (length, 0))
    return _softmax_attention(query, key, value, bias.to(query.dtype), scale)


def _softmax_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    grouped = query.shape[1] != key.shape[1]
    output = F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=grouped
    )
    return output.transpose(1, 2).flatten(2)
