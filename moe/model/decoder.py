"""The decoder. Its config makes it any of the model families."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moe.config.model import Architecture
from moe.experts.backend import compute_dtype
from moe.kernels.policy import policy_for
from moe.model.attention.attending import KeyValueCache, document_spans
from moe.model.attention.rotary import rotary_table
from moe.model.block import Block
from moe.model.head import Head, Losses, TiedHead
from moe.model.moe_layer import MoELayer
from moe.model.mtp import MtpLayer, ahead
from moe.model.norm import RMSNorm
from moe.model.roles import with_role
from moe.routing.choice import TokenRouting
from moe.routing.hashing import hash_tables
from moe.routing.replay import by_layer
from moe.routing.router import Router
from moe.routing.stats import RoutingStats


class DecoderOutput(NamedTuple):
    logits: Tensor  # [B, S, V]; empty if it was given targets
    stats: RoutingStats  # stacked over the L MoE layers, of which a dense model has none
    routings: list[TokenRouting]  # of each of those, if they were asked for
    mtp_logits: tuple[Tensor, ...] = ()  # [B, S, V] for each depth
    losses: tuple[Losses, ...] = ()  # if it was given targets: of the next token, and then of each depth
    # Of a part of the blocks: the MoE layers before it, and its result [B, S, H] if more follow. It then has no head.
    layers_before: int = 0
    hidden: Tensor | None = None


class Replay(NamedTuple):
    """Routing to repeat: these two fields of an earlier pass's statistics, each [L, B, S, K]."""

    expert_ids: Tensor
    dropped: Tensor


class Decoder(nn.Module):
    ahead = staticmethod(ahead)

    def __init__(self, config: Architecture, vocab_size: int) -> None:
        super().__init__()
        self.config = model = config.model
        self.score, self._experts, self._k = config.router.score, config.moe.num_experts, config.topk.k
        self.embed_tokens = with_role("embedding", nn.Embedding(vocab_size, model.hidden))
        tables = hash_tables(config, vocab_size)
        self.layers = nn.ModuleList(Block(config, index, tables.get(index)) for index in range(model.layers))
        self.norm = RMSNorm(model.hidden, model.norm_eps)
        self.lm_head = TiedHead(self.embed_tokens) if model.tie_embeddings else Head(model.hidden, vocab_size)
        self.mtp = nn.ModuleList(MtpLayer(config, model.layers + depth) for depth in range(model.mtp_depth))
        self.parts = [range(model.layers)]  # the runs of blocks that it holds
        policy_for(config.backend.name).apply_to(self)

    def keep(self, parts: list[range]) -> None:
        """Drops all that those runs of blocks do not need. What stays keeps its name."""
        self.parts, is_first, is_last = parts, parts[0].start == 0, parts[-1].stop == len(self.layers)
        for index in set(range(len(self.layers))).difference(*parts):
            self.layers.register_module(str(index), None)
        if not (is_first or (is_last and self.config.embeds_twice)):
            self.register_module("embed_tokens", None)
        if not is_last:
            self.mtp = nn.ModuleList()
            self.register_module("norm", None)
            self.register_module("lm_head", None)

    def forward(
        self,
        tokens: Tensor,
        mask: Tensor | None = None,
        *,
        positions: Tensor | None = None,
        documents: Tensor | None = None,
        targets: Tensor | None = None,
        counted: Tensor | None = None,
        replay: Replay | None = None,
        with_routing: bool = False,
        cache: KeyValueCache | None = None,
        part: range | None = None,
        hidden: Tensor | None = None,
    ) -> DecoderOutput:
        """`tokens` is [B, S], and the next five are as in `moe.data.stream.Batch`. They follow those in `cache`.

        With `part`, only those blocks run, from the `hidden` states that the part before them returned.
        """
        part, moe_layers = part or range(len(self.layers)), self.config.moe_layers
        before = sum(index < part.start for index in moe_layers)
        if positions is None:
            first = 0 if cache is None else cache.length
            positions = torch.arange(first, first + tokens.shape[1], device=tokens.device)[None]
        rotary, spans = rotary_table(self.config, positions), None if documents is None else document_spans(documents)
        layers: list[RoutingStats] = []
        routings = []

        def through(block: nn.Module, hidden: Tensor) -> Tensor:
            if not block.is_sparse:
                return block(hidden, rotary, spans, cache)[0]
            number = before + len(layers)
            given = {} if replay is None else {name: field[number] for name, field in replay._asdict().items()}
            if block.mlp.router.table is not None:  # type: ignore[union-attr]
                given["token_ids"] = tokens
            hidden, stats, *more = block(hidden, rotary, spans, cache, mask=mask, with_routing=with_routing, **given)
            layers.append(stats)
            if with_routing:
                logits, weights = more
                routings.append(TokenRouting(logits, stats.expert_ids.flatten(0, 1), weights, self.score))
            return hidden

        def stats() -> RoutingStats:
            own = RoutingStats.stack(layers) if layers else RoutingStats.of_no_layer(tokens, self._experts, self._k)
            return own.among(before, len(moe_layers))

        embedded = functools.cache(lambda: self._embed(tokens))
        hidden = embedded() if hidden is None else hidden
        for index in part:
            hidden = through(self.layers[index], hidden)
        if part.stop < len(self.layers):
            return DecoderOutput(hidden.new_empty(0), stats(), routings, layers_before=before, hidden=hidden)
        finals = [self.norm(hidden)]
        mtp: Any
        for depth, mtp in enumerate(self.mtp, 1):
            finals.append(mtp.norm(through(mtp.block, mtp.join(self.ahead(embedded(), depth, documents), finals[-1]))))
        final, *deeper = (_scaled(each, self.config.logit_scale) for each in finals)
        if targets is None:
            logits, *mtp_logits = map(self.lm_head, (final, *deeper))
            return DecoderOutput(logits, stats(), routings, tuple(mtp_logits), layers_before=before)
        losses = [self.lm_head(final, targets, counted)]
        for depth, counted_there in enumerate(self.counted_ahead(targets, counted, documents), 1):
            losses.append(self.lm_head(deeper[depth - 1], self.ahead(targets, depth, None), counted_there))
        return DecoderOutput(hidden.new_empty(0), stats(), routings, losses=tuple(losses), layers_before=before)

    def counted_ahead(self, targets: Tensor, counted: Tensor | None, documents: Tensor | None) -> list[Tensor]:
        """The tokens [B, S] that count in the loss of each depth of MTP."""
        return [
            self.ahead(torch.ones_like(targets, dtype=torch.bool) if counted is None else counted, depth, documents)
            for depth in range(1, self.config.mtp_depth + 1)
        ]

    def _embed(self, tokens: Tensor) -> Tensor:
        embedded = _scaled(self.embed_tokens(tokens), self.config.embedding_scale)
        return embedded.to(compute_dtype(embedded))

    def replay_of(self, record: Tensor | None, tokens: Tensor) -> Replay | None:
        """From the expert ids that an inference engine recorded for `tokens`."""
        if record is None:
            return None
        expert_ids = by_layer(torch.as_tensor(record, device=tokens.device), tokens, self.config, self._k)
        return Replay(expert_ids, torch.zeros_like(expert_ids, dtype=torch.bool))

    def blocks(self) -> list[Block]:
        """In the order in which they run, with those of MTP."""
        blocks: list[Any] = [*self.layers, *(mtp.block for mtp in self.mtp)]
        return [block for block in blocks if block is not None]

    def selection_biases(self) -> Tensor:
        """[L, E], with zeros for the layers that it does not hold."""
        own = {number: router.selection_bias for number, router in self.routers().items()}
        zeros = torch.zeros(len(self.config.moe_layers), self._experts, device=next(self.parameters()).device)
        return torch.stack([own.get(number, zero) for number, zero in enumerate(zeros)]) if own else zeros

    def routers(self) -> dict[int, Router]:
        """Those that it holds, by their place among the L MoE layers."""
        blocks: list[Any] = [*self.layers, *(mtp.block for mtp in self.mtp)]
        places = enumerate(index for index in self.config.moe_layers if index < len(blocks))
        return {number: blocks[index].mlp.router for number, index in places if blocks[index] is not None}

    def distinct_parameters(self) -> list[nn.Parameter]:
        """Without an embedding that is only a copy of the first part's."""
        is_copy = self.embed_tokens is not None and self.parts[0].start > 0
        return [each for each in self.parameters() if not (is_copy and each is self.embed_tokens.weight)]

    def moe_layers(self) -> list[MoELayer]:
        return [block.mlp for block in self.blocks() if isinstance(block.mlp, MoELayer)]

    def parameter_counts(self) -> tuple[int, int]:
        """All the parameters, and those that one token uses without the embedding and the head."""
        return _count(self), active_parameters(self) - _count(self.embed_tokens) - _count(self.lm_head)


def active_parameters(module: nn.Module) -> int:
    """Without the experts that a token does not choose."""
    routed = ((each.router, _count(each.experts)) for each in module.modules() if isinstance(each, MoELayer))
    return _count(module) - sum(
        size // router.num_experts * (router.num_experts - router.topk.k) for router, size in routed
    )


def stored_tensors(architecture: Architecture, selection_bias: bool) -> dict[str, Tensor]:
    """The names and shapes of a decoder's state, as meta tensors."""
    with torch.device("meta"):
        state = Decoder(architecture, architecture.model.vocab_size or 0).state_dict()
    return {name: tensor for name, tensor in state.items() if selection_bias or not name.endswith("selection_bias")}


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _scaled(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor * factor
