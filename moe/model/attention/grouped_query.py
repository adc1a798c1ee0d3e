"""Causal grouped-query attention with rotary positions."""

from typing import Any

import torch
from torch import Tensor, nn

from moe.config.model import ModelConfig
from moe.kernels.policy import FUSED
from moe.kernels.rotary.operators import norm_and_rotate
from moe.model.attention.attending import KeyValueCache, attend
from moe.model.attention.rotary import rotate
from moe.model.norm import RMSNorm


class Attention(nn.Module):
    role, kernels = "attention", FUSED
    attend = staticmethod(attend)  # the one step that looks at other positions

    def __init__(self, config: ModelConfig, window: int | None) -> None:
        super().__init__()
        self.head_size, self.scale, self.window = config.head_size, config.attention_scale, window
        queries, keys = config.heads * self.head_size, config.num_kv_heads * self.head_size
        self.q_proj = nn.Linear(config.hidden, queries, bias=config.qkv_bias)
        self.k_proj = nn.Linear(config.hidden, keys, bias=config.qkv_bias)
        self.v_proj = nn.Linear(config.hidden, keys, bias=config.qkv_bias)
        self.o_proj = nn.Linear(queries, config.hidden, bias=config.output_bias)
        self.sinks = nn.Parameter(torch.zeros(config.heads)) if config.attention_sinks else None
        self.q_norm, self.k_norm = (
            None
            if config.qk_norm == "none"
            else RMSNorm(self.head_size if config.qk_norm == "head" else width, config.norm_eps)
            for width in (queries, keys)
        )

    def forward(self, hidden: Tensor, rotary: Tensor, spans: Tensor | None, cache: KeyValueCache | None) -> Tensor:
        query = self._position(self.q_proj(hidden), self.q_norm, rotary)
        key = self._position(self.k_proj(hidden), self.k_norm, rotary)
        value = self.v_proj(hidden).unflatten(-1, (-1, self.head_size))
        if cache is not None:
            key, value = cache.extend(self, key, value)
        mixed = self.attend(query, key, value, spans, self.kernels, self.scale, window=self.window, sinks=self.sinks)
        return self.o_proj(mixed)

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
