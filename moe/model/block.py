"""One block of the decoder: attention, and then an MoE layer or a dense MLP."""

import functools
from typing import Any

from torch import Tensor, nn

from moe.config.model import Architecture
from moe.experts.activations import Activation
from moe.kernels.recomputation import recompute
from moe.model.attention.attending import KeyValueCache
from moe.model.attention.grouped_query import Attention
from moe.model.attention.latent import LatentAttention
from moe.model.mlp import MLP
from moe.model.moe_layer import MoELayer
from moe.model.norm import RMSNorm
from moe.model.roles import with_role
from moe.routing.hashing import HashTable


class Block(nn.Module):
    def __init__(self, config: Architecture, index: int, table: HashTable | None = None) -> None:
        super().__init__()
        model, moe = config.model, config.moe
        self.is_sparse = index in model.moe_layers
        self.recompute, self.residual_scale = model.recompute, model.residual_scale
        self.input_layernorm = RMSNorm(model.hidden, model.norm_eps)
        self.self_attn = (
            Attention(model, model.window(index)) if model.kv_rank is None else LatentAttention(model, model.kv_rank)
        )
        self.post_attention_layernorm = RMSNorm(model.hidden, model.norm_eps)
        self.mlp: MoELayer | MLP
        if self.is_sparse:
            self.mlp = MoELayer(
                model.hidden,
                model.expert_width,
                moe=moe,
                topk=config.topk,
                router=config.router,
                backend=config.backend,
                table=table,
            )
            self.mlp.router.is_recomputed = model.recomputes("mlp")
        else:
            activation = Activation(moe.activation, moe.activation_limit)
            self.mlp = with_role("dense_mlp", MLP(model.hidden, config.mlp_width(index), activation))

    def forward(
        self, hidden: Tensor, rotary: Tensor, spans: Tensor | None, cache: KeyValueCache | None = None, **routing: Any
    ) -> tuple[Any, ...]:
        """The new hidden states, and then whatever else the MoE layer returns. `routing` is for that layer."""
        if self.recompute is True:
            return recompute(functools.partial(self._compute, cache=cache, **routing), hidden, rotary, spans)
        return self._compute(hidden, rotary, spans, cache, **routing)

    def _compute(
        self, hidden: Tensor, rotary: Tensor, spans: Tensor | None, cache: KeyValueCache | None, **routing: Any
    ) -> tuple[Any, ...]:
        attended = self._run("attention", self.self_attn, self.input_layernorm(hidden), rotary, spans, cache)
        hidden = hidden.add(attended, alpha=self.residual_scale)
        result = self._run("mlp", self.mlp, self.post_attention_layernorm(hidden), **routing)
        update, *others = result if self.is_sparse else (result,)
        return hidden.add(update, alpha=self.residual_scale), *others

    def _run(self, half: str, module: nn.Module, *inputs: Any, **options: Any) -> Any:
        if self.recompute == half:
            return recompute(functools.partial(module, **options), *inputs)
        return module(*inputs, **options)
