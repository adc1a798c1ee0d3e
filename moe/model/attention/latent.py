"""DeepSeek's multi-head latent attention: keys and values come from one narrow latent, and share their rotary part."""

import torch
from torch import Tensor, nn

from moe.config.model import ModelConfig
from moe.kernels.policy import FUSED
from moe.model.attention.attending import KeyValueCache, attend
from moe.model.attention.rotary import rotate, yarn_gain
from moe.model.norm import RMSNorm

_LATENT_EPS = 1e-6  # whatever the other norms have, as in transformers


class LatentAttention(nn.Module):
    role, kernels = "attention", FUSED
    attend = staticmethod(attend)

    def __init__(self, config: ModelConfig, kv_rank: int) -> None:
        super().__init__()
        self.config, self.kv_rank = config, kv_rank
        self.plain_size, self.value_size = config.head_size - config.rotary_size, config.value_dim or config.head_size
        queries = config.heads * config.head_size
        if config.q_rank is None:
            self.q_proj = nn.Linear(config.hidden, queries, bias=False)
        else:
            self.q_a_proj = nn.Linear(config.hidden, config.q_rank, bias=False)
            self.q_a_layernorm = RMSNorm(config.q_rank, _LATENT_EPS)
            self.q_b_proj = nn.Linear(config.q_rank, queries, bias=False)
        self.kv_a_proj_with_mqa = nn.Linear(config.hidden, kv_rank + config.rotary_size, bias=False)
        self.kv_a_layernorm = RMSNorm(kv_rank, _LATENT_EPS)
        self.kv_b_proj = nn.Linear(kv_rank, config.heads * (self.plain_size + self.value_size), bias=False)
        self.o_proj = nn.Linear(config.heads * self.value_size, config.hidden, bias=False)
        gain = yarn_gain(config, config.yarn_mscale_all_dim)
        self.scale = (config.attention_scale or config.head_size**-0.5) * gain**2

    def forward(self, hidden: Tensor, rotary: Tensor, spans: Tensor | None, cache: KeyValueCache | None) -> Tensor:
        config = self.config
        query = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(hidden))) if config.q_rank else self.q_proj(hidden)
        query, turning_query = query.unflatten(-1, (config.heads, -1)).split([self.plain_size, config.rotary_size], -1)
        latent, turning_key = self.kv_a_proj_with_mqa(hidden).split([self.kv_rank, config.rotary_size], -1)
        expanded = self.kv_b_proj(self.kv_a_layernorm(latent)).unflatten(-1, (config.heads, -1))
        key, value = expanded.split([self.plain_size, self.value_size], -1)

        query = torch.cat([query, self._rotate(turning_query, rotary)], -1)
        key = torch.cat([key, self._rotate(turning_key[:, :, None], rotary).expand_as(turning_query)], -1)
        if cache is not None:
            key, value = cache.extend(self, key, value)
        return self.o_proj(self.attend(query, key, value, spans, self.kernels, self.scale))

    def _rotate(self, heads: Tensor, rotary: Tensor) -> Tensor:
        if self.config.rotary_interleaved:  # queries and keys are reordered alike, so their products stay
            heads = heads.unflatten(-1, (-1, 2)).mT.flatten(-2)
        return rotate(heads, rotary)
