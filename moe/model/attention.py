"""Causal grouped-query attention with rotary positions, and the norm that it shares with the decoder."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe.config.model import ModelConfig
from moe.kernels.attention.operators import attend_within
from moe.kernels.policy import FUSED, KernelPolicy
from moe.kernels.rotary.operators import norm_and_rotate
from moe.model.rotary import rotate


class RMSNorm(nn.RMSNorm):
    """Computes with its weight in the input's dtype, as it would under FSDP2's mixed precision."""

    role = "norm"

    def forward(self, hidden: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            return F.rms_norm(hidden, self.normalized_shape, self.weight.to(hidden.dtype), self.eps)


def document_spans(documents: Tensor) -> Tensor:
    """Each token's document [B, S], in rising order -> [2, B, S]: where that starts, and where the next one does."""
    documents = documents.contiguous()
    return torch.stack([torch.searchsorted(documents, documents, out_int32=True, right=end) for end in (False, True)])


def attend(
    query: Tensor, key: Tensor, value: Tensor, spans: Tensor | None, kernels: KernelPolicy, scale: float | None = None
) -> Tensor:
    """Each [B, S, heads, size] -> [B, S, heads * size]. Without `spans`, a query sees all the earlier keys."""
    if spans is not None and kernels.documents(query, value):
        return attend_within(query, key, value, spans, scale or query.shape[-1] ** -0.5).flatten(2)
    visible = None if spans is None else (spans[0, :, None, :, None] == spans[0, :, None, None, :]).tril()
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    grouped = query.shape[1] != key.shape[1]
    output = F.scaled_dot_product_attention(
        query, key, value, visible, is_causal=visible is None, scale=scale, enable_gqa=grouped
    )
    return output.transpose(1, 2).flatten(2)


class Attention(nn.Module):
    role, kernels = "attention", FUSED

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.head_size = config.head_size
        queries, keys = config.heads * self.head_size, config.num_kv_heads * self.head_size
        self.q_proj = nn.Linear(config.hidden, queries, bias=config.qkv_bias)
        self.k_proj = nn.Linear(config.hidden, keys, bias=config.qkv_bias)
        self.v_proj = nn.Linear(config.hidden, keys, bias=config.qkv_bias)
        self.o_proj = nn.Linear(queries, config.hidden, bias=False)
        self.q_norm, self.k_norm = (
            None
            if config.qk_norm == "none"
            else RMSNorm(self.head_size if config.qk_norm == "head" else width, config.norm_eps)
            for width in (queries, keys)
        )

    def forward(self, hidden: Tensor, rotary: Tensor, spans: Tensor | None) -> Tensor:
        query = self._position(self.q_proj(hidden), self.q_norm, rotary)
        key = self._position(self.k_proj(hidden), self.k_norm, rotary)
        value = self.v_proj(hidden).unflatten(-1, (-1, self.head_size))
        return self.o_proj(attend(query, key, value, spans, self.kernels))

    def _position(self, projected: Tensor, norm: Any, rotary: Tensor) -> Tensor:
        """[B, S, heads * head size] -> [B, S, heads, head size]. The norm spans one head, or all of them."""
        heads = projected.unflatten(-1, (-1, self.head_size))
        if norm is None:
            return rotate(heads, rotary)
        if self.kernels.rotary(heads):  # its table has a row for each position: of one sequence, or of all as one
            as_tabled = heads.reshape(-1, rotary.shape[1] * rotary.shape[2], *heads.shape[2:])
            return norm_and_rotate(as_tabled, norm.weight.to(heads.dtype), rotary.flatten(1, 2), norm.eps).view_as(
                heads
            )
        return rotate(norm(projected.unflatten(-1, (-1, *norm.normalized_shape))).view_as(heads), rotary)
