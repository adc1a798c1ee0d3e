"""The decoder. By its config it is GLM-4.5, DeepSeek-V3, Qwen3-MoE, Mixtral or OLMoE."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from moe.config.model import Architecture
from moe.experts.activations import Activation
from moe.experts.backend import compute_dtype
from moe.model.attention import Attention, RMSNorm
from moe.model.latent_attention import LatentAttention
from moe.model.mlp import MLP
from moe.model.moe_layer import MoELayer
from moe.model.rotary import rotary_table
from moe.routing.stats import RoutingStats


class DecoderOutput(NamedTuple):
    logits: Tensor  # [B, S, V]
    stats: RoutingStats  # stacked over the L MoE layers


class Block(nn.Module):
    def __init__(self, config: Architecture, is_sparse: bool) -> None:
        super().__init__()
        model, moe = config.model, config.moe
        self.is_sparse, self.recompute = is_sparse, model.recompute
        self.input_layernorm = RMSNorm(model.hidden, model.norm_eps)
        fuse = config.backend.fuses_the_rest
        self.self_attn = Attention(model, fuse) if model.kv_rank is None else LatentAttention(model, model.kv_rank)
        self.post_attention_layernorm = RMSNorm(model.hidden, model.norm_eps)
        self.mlp: MoELayer | MLP
        if is_sparse:
            self.mlp = MoELayer(
                model.hidden,
                model.expert_width,
                moe=moe,
                topk=config.topk,
                router=config.router,
                backend=config.backend,
            )
        else:
            activation = Activation(moe.activation, moe.activation_limit)
            self.mlp = MLP(model.hidden, model.dense_size, activation)

    def forward(self, hidden: Tensor, rotary: Tensor, mask: Tensor | None) -> tuple[Tensor, RoutingStats | None]:
        if self.recompute:
            return checkpoint(self._compute, hidden, rotary, mask, use_reentrant=False, preserve_rng_state=False)
        return self._compute(hidden, rotary, mask)

    def _compute(self, hidden: Tensor, rotary: Tensor, mask: Tensor | None) -> tuple[Tensor, RoutingStats | None]:
        hidden = hidden + self.self_attn(self.input_layernorm(hidden), rotary)
        normed = self.post_attention_layernorm(hidden)
        update, stats = self.mlp(normed, mask) if self.is_sparse else (self.mlp(normed), None)
        return hidden + update, stats


class Decoder(nn.Module):
    def __init__(self, config: Architecture, vocab_size: int) -> None:
        super().__init__()
        self.config = model = config.model
        self.embed_tokens = nn.Embedding(vocab_size, model.hidden)
        self.layers = nn.ModuleList(Block(config, index >= model.dense_layers) for index in range(model.layers))
        self.norm = RMSNorm(model.hidden, model.norm_eps)
        self.lm_head = nn.Linear(model.hidden, vocab_size, bias=False)

    def forward(self, tokens: Tensor, mask: Tensor | None = None) -> DecoderOutput:
        """`tokens` is [B, S]. `mask` [B, S] is false at padding, which must come at the end of its sequence."""
        hidden = self.embed_tokens(tokens)
        hidden = hidden.to(compute_dtype(hidden))
        rotary = rotary_table(self.config, tokens.shape[1], tokens.device)
        layers = []
        for block in self.layers:
            hidden, stats = block(hidden, rotary, mask)
            if stats is not None:
                layers.append(stats)
        return DecoderOutput(self.lm_head(self.norm(hidden)), RoutingStats.stack(layers))

    def moe_layers(self) -> list[MoELayer]:
        return [module for module in self.modules() if isinstance(module, MoELayer)]

    def parameter_counts(self) -> tuple[int, int]:
        """All the parameters, and those that one token uses without the embedding and the head."""
        total = _count(self)
        idle = sum(
            _count(layer.experts) // layer.router.num_experts * (layer.router.num_experts - layer.router.topk.k)
            for layer in self.moe_layers()
        )
        return total, total - idle - _count(self.embed_tokens) - _count(self.lm_head)


def stored_tensors(architecture: Architecture, selection_bias: bool) -> dict[str, Tensor]:
    """The names and shapes of a decoder's state, as meta tensors."""
    with torch.device("meta"):
        state = Decoder(architecture, architecture.model.vocab_size or 0).state_dict()
    return {name: tensor for name, tensor in state.items() if selection_bias or not name.endswith("selection_bias")}


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
