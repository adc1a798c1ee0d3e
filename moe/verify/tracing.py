"""Recording one optimizer step of the real trainer: its losses, raw gradients and routing."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from lightning import Callback, Trainer
from torch import Tensor
from torch.distributed.tensor import DTensor

from moe.config.schema import Config
from moe.data.corpus import BYTE_VOCABULARY, Corpus
from moe.data.stream import TokenStream
from moe.parallel.collectives import gather_from_ranks, rank
from moe.parallel.dtensor import shard_offsets, to_local
from moe.training.module import LanguageModel
from moe.training.resolve import resolve
from moe.training.strategy import build_trainer

BySequence = dict[tuple[int, ...], Tensor]  # a sequence's tokens -> [L, S, K]


@dataclass
class Trace:
    """Over all ranks, on the CPU."""

    metrics: dict[str, float] = field(default_factory=dict)
    gradients: dict[str, Tensor] = field(default_factory=dict)  # before clipping and the optimizer
    bias_updates: Tensor = field(default_factory=torch.Tensor)  # [L, E]
    choices: BySequence = field(default_factory=dict)  # expert ids
    drops: BySequence = field(default_factory=dict)
    rerouted: float = 0.0  # when following: the share of slots that this run would have chosen or dropped otherwise


def trace_step(config: Config, follow: Trace | None = None) -> Trace:
    """Runs step 1 on random tokens. With `follow`, it takes that trace's choices of experts in place of its own.

    One rerouted token changes an expert's gradient by far more than rounding does, and rounding turns near-ties.
    """
    trainer = replace(config.trainer, max_steps=2, log_every=1, val_every=None)  # the last step would validate
    # Every layout must sum alike, and a CUDA graph would not call the hooks.
    trainer = replace(trainer, grad_precision="fp32", cuda_graph=False)
    config = resolve(replace(config, optim=replace(config.optim, clip_norm=None), trainer=trainer))
    size = config.data.global_batch * config.data.seq_len + 1
    tokens = np.random.default_rng(config.seed).integers(BYTE_VOCABULARY, size=size)
    tracer = _Tracer(follow)
    module = LanguageModel(config, TokenStream(Corpus(tokens, tokens, BYTE_VOCABULARY, ""), config, rank()))
    build_trainer(config, [tracer]).fit(module)
    return tracer.trace


class _Tracer(Callback):
    def __init__(self, follow: Trace | None) -> None:
        self.trace, self.follow = Trace(), follow
        self.sequences: list[tuple[int, ...]] = []  # of the forward pass under way
        self.slots, self.rerouted = 0, 0

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        module.decoder.register_forward_pre_hook(self._note_sequences)
        module.decoder.register_forward_hook(self._note_routing)
        generator = torch.Generator().manual_seed(0)
        for index, layer in enumerate(module.decoder.moe_layers()):
            bias = layer.router.selection_bias
            if module.config.balance.bias_rate:  # as if some ten steps had moved it
                bias.copy_(10 * module.config.balance.bias_rate * torch.randn(len(bias), generator=generator))
            if self.follow is not None:
                self._make_follow(layer, index, self.follow)
        self.biases = _biases(module)

    def _note_sequences(self, decoder: Any, inputs: tuple[Tensor, ...]) -> None:
        self.sequences = [tuple(row) for row in inputs[0].tolist()]

    def _note_routing(self, decoder: Any, inputs: Any, output: Any) -> None:
        self.trace.choices.update(zip(self.sequences, output.stats.expert_ids.cpu().unbind(1), strict=True))
        self.trace.drops.update(zip(self.sequences, output.stats.dropped.cpu().unbind(1), strict=True))

    def _make_follow(self, layer: Any, index: int, leader: Trace) -> None:
        own_select, own_drop = layer.router.select, layer._drop

        def select(logits: Tensor) -> Tensor:
            given = torch.cat([leader.choices[sequence][index] for sequence in self.sequences])
            self.slots += given.numel()
            self.rerouted += int((given[:, :, None] != own_select(logits)[:, None, :]).all(-1).sum())
            return given

        def drop(*arguments: Any) -> Tensor:
            given = torch.cat([leader.drops[sequence][index] for sequence in self.sequences])
            self.rerouted += int((given != own_drop(*arguments)).sum())
            return given

        layer.router.select, layer._drop = select, drop

    def on_before_optimizer_step(self, trainer: Trainer, module: Any, optimizer: Any) -> None:
        for name, parameter in module.decoder.named_parameters():
            self.trace.gradients[name] = _gather_whole(parameter.grad)

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        trace, trainer.should_stop = self.trace, True
        trace.metrics, trace.bias_updates = module.metrics, _biases(module) - self.biases
        trace.rerouted = self.rerouted / max(self.slots, 1)
        trace.choices, trace.drops = (
            {sequence: value for part in gather_from_ranks(own) for sequence, value in part.items()}
            for own in (trace.choices, trace.drops)
        )


def _biases(module: Any) -> Tensor:
    return torch.stack([layer.router.selection_bias.cpu() for layer in module.decoder.moe_layers()])


def _gather_whole(tensor: Tensor) -> Tensor:
    """On the CPU. Every rank's shard is used, so copies that disagree show up as NaN."""
    if not isinstance(tensor, DTensor):
        return tensor.detach().cpu().clone()
    whole, filled = torch.zeros(tensor.shape), torch.zeros(tensor.shape, dtype=torch.bool)
    for offsets, shard in gather_from_ranks((shard_offsets(tensor), to_local(tensor).detach().cpu())):
        place = tuple(slice(start, start + size) for start, size in zip(offsets, shard.shape, strict=True))
        if shard.numel():
            whole[place] = shard.masked_fill(filled[place] & (whole[place] != shard), torch.nan)
            filled[place] = True
    return whole
