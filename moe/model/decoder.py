"""The decoder. By its config it is GLM-4.5, DeepSeek-V3, Qwen3-MoE, Mixtral or OLMoE."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from moe.config.model import Architecture
from moe.experts.activations import Activation
from moe.experts.backend import compute_dtype
from moe.kernels.policy import FUSED, policy_for
from moe.model.attention import Attention, RMSNorm, document_spans
from moe.model.latent_attention import LatentAttention
from moe.model.mlp import MLP
from moe.model.moe_layer import MoELayer
from moe.model.roles import with_role
from moe.model.rotary import rotary_table
from moe.routing.choice import TokenRouting
from moe.routing.stats import RoutingStats


class DecoderOutput(NamedTuple):
    logits: Tensor  # [B, S, V]
    stats: RoutingStats  # stacked over the L MoE layers
    routings: list[TokenRouting]  # of each of those, if they were asked for


class Replay(NamedTuple):
    """Routing to repeat: these two fields of an earlier pass's statistics, each [L, B, S, K]."""

    expert_ids: Tensor
    dropped: Tensor


class Block(nn.Module):
    def __init__(self, config: Architecture, is_sparse: bool) -> None:
        super().__init__()
        model, moe = config.model, config.moe
        self.is_sparse, self.recompute = is_sparse, model.recompute
        self.input_layernorm = RMSNorm(model.hidden, model.norm_eps)
        self.self_attn = Attention(model) if model.kv_rank is None else LatentAttention(model, model.kv_rank)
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
            self.mlp = with_role("dense_mlp", MLP(model.hidden, model.dense_size, activation))

    def forward(self, hidden: Tensor, rotary: Tensor, spans: Tensor | None, **routing: Any) -> tuple[Any, ...]:
        """The new hidden states, and then whatever else the MoE layer returns. `routing` is for that layer."""
        if self.recompute:
            compute = functools.partial(self._compute, **routing)
            return checkpoint(compute, hidden, rotary, spans, use_reentrant=False, preserve_rng_state=False)
        return self._compute(hidden, rotary, spans, **routing)

    def _compute(self, hidden: Tensor, rotary: Tensor, spans: Tensor | None, **routing: Any) -> tuple[Any, ...]:
        hidden = hidden + self.self_attn(self.input_layernorm(hidden), rotary, spans)
        normed = self.post_attention_layernorm(hidden)
        update, *others = self.mlp(normed, **routing) if self.is_sparse else (self.mlp(normed),)
        return hidden + update, *others


class Decoder(nn.Module):
    kernels = FUSED  # for the loss

    def __init__(self, config: Architecture, vocab_size: int) -> None:
        super().__init__()
        self.config = model = config.model
        self.score = config.router.score
        self.embed_tokens = with_role("embedding", nn.Embedding(vocab_size, model.hidden))
        self.layers = nn.ModuleList(Block(config, index >= model.dense_layers) for index in range(model.layers))
        self.norm = RMSNorm(model.hidden, model.norm_eps)
        self.lm_head = with_role("head", nn.Linear(model.hidden, vocab_size, bias=False))
        policy_for(config.backend.name).apply_to(self)

    def forward(
        self,
        tokens: Tensor,
        mask: Tensor | None = None,
        *,
        positions: Tensor | None = None,
        documents: Tensor | None = None,
        replay: Replay | None = None,
        with_routing: bool = False,
    ) -> DecoderOutput:
        """`tokens` is [B, S], and the next three are as in `moe.data.stream.Batch`."""
        hidden = self.embed_tokens(tokens)
        hidden = hidden.to(compute_dtype(hidden))
        if positions is None:
            positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
        rotary, spans = rotary_table(self.config, positions), None if documents is None else document_spans(documents)
        layers: list[RoutingStats] = []
        routings = []
        for block in self.layers:
            if not block.is_sparse:
                (hidden,) = block(hidden, rotary, spans)
                continue
            given = {} if replay is None else {name: field[len(layers)] for name, field in replay._asdict().items()}
            hidden, stats, *more = block(hidden, rotary, spans, mask=mask, with_routing=with_routing, **given)
            layers.append(stats)
            if with_routing:
                logits, weights = more
                routings.append(TokenRouting(logits, stats.expert_ids.flatten(0, 1), weights, self.score))
        return DecoderOutput(self.lm_head(self.norm(hidden)), RoutingStats.stack(layers), routings)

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
