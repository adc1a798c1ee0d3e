"""Causal grouped-query attention with rotary positions, and the norm that it shares with the decoder."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe.config.model import ModelConfig


class RMSNorm(nn.RMSNorm):
    """Computes with its weight in the input's dtype, as it would under FSDP2's mixed precision."""

    def forward(self, hidden: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            return F.rms_norm(hidden, self.normalized_shape, self.weight.to(hidden.dtype), self.eps)


def rotary_table(config: ModelConfig, length: int, device: torch.device) -> Tensor:
    """Cosines and sines, [2, S, 1, rotated channels / 2] in fp32."""
    exponents = torch.arange(0, config.rotary_size, 2, device=device) / config.rotary_size
    angles = torch.arange(length, device=device)[:, None, None] * (1 / config.rope_theta**exponents)
    return torch.stack([angles.cos(), angles.sin()])


def _rotate(heads: Tensor, rotary: Tensor) -> Tensor:
    """Turns channel i of `heads` [B, S, heads, head size] with channel i + half; the channels beyond stay."""
    cos, sin = rotary.to(heads.dtype)
    half = cos.shape[-1]
    first, second, rest = heads.split([half, half, heads.shape[-1] - 2 * half], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


class Attention(nn.Module):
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

    def forward(self, hidden: Tensor, rotary: Tensor) -> Tensor:
        query = _rotate(self._heads(self.q_proj(hidden), self.q_norm), rotary)
        key = _rotate(self._heads(self.k_proj(hidden), self.k_norm), rotary)
        value = self._heads(self.v_proj(hidden), None)
        output = F.scaled_dot_product_attention(
            query.transpose(1, 2),
            key.transpose(1, 2),
            value.transpose(1, 2),
            is_causal=True,
            enable_gqa=query.shape[2] != key.shape[2],
        )
        return self.o_proj(output.transpose(1, 2).flatten(2))

    def _heads(self, projected: Tensor, norm: RMSNorm | None) -> Tensor:
        """[B, S, heads * head size] -> [B, S, heads, head size]"""
        if norm is not None:  # as wide as one head, or as all of them
            projected = norm(projected.unflatten(-1, (-1, *norm.normalized_shape))).flatten(2)
        return projected.unflatten(-1, (-1, self.head_size))
