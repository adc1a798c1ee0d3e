"""Recording one optimizer step of the real trainer: its losses, raw gradients, update and routing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch
from torch import Tensor

from moe.config.schema import Config
from moe.data.stream import Batch, TokenStream
from moe.data.tokenizer import BYTE_VOCABULARY
from moe.model.decoder import DecoderOutput, Replay
from moe.model.roles import Described, described_parameters
from moe.parallel.collectives import gather_from_ranks, rank
from moe.parallel.dtensor import shard_offsets, to_local
from moe.routing.capacity import expert_capacity, over_capacity
from moe.routing.choice import choose
from moe.training.data import TokenData
from moe.training.module import LanguageModel
from moe.training.step.objective import Objective, StepTotals
from moe.training.step.terms import Sums
from moe.training.strategy import build_trainer
from moe.verify.corpus import random_corpus

BySequence = dict[tuple[int, ...], Tensor]  # a sequence's tokens -> [L, S, K]
_EMBEDDING_GAIN = 8
_ADAPTER_GAIN = 0.2  # an adapter then adds about half as much as its matrix has
_RECORDED = ("inputs", "expert_ids", "dropped")
_TIMINGS = ("perf/tokens_per_s", "perf/mfu")


@dataclass
class Trace:
    """Over all ranks, on the CPU."""

    metrics: dict[str, float] = field(default_factory=dict)
    roles: dict[str, str] = field(default_factory=dict)  # of each parameter
    gradients: dict[str, Tensor] = field(default_factory=dict)  # before clipping; a frozen parameter has none
    updates: dict[str, Tensor] = field(default_factory=dict)  # what the optimizer added to each parameter
    bias_updates: Tensor = field(default_factory=torch.Tensor)  # [L, E]
    stale_copies: int = 0  # of the weights that the next step would compute with
    choices: BySequence = field(default_factory=dict)  # expert ids
    drops: BySequence = field(default_factory=dict)
    rerouted: float = 0.0  # when following: the share of slots that this run would have chosen or dropped otherwise


def trace_step(config: Config, follow: Trace | None = None) -> Trace:
    """Runs step 1 of a resolved config on random tokens.

    With `follow` it replays that trace's routing: rounding turns near-ties, and one rerouted token changes an expert's
    gradient by far more than rounding does. An optimizer magnifies the rounding of a small or low-rank gradient
    likewise, so every trace gives its optimizer the same random one.
    """
    trainer = replace(config.trainer, max_steps=2, log_every=1, val_every=None)  # the last step would validate
    config = replace(config, optim=replace(config.optim, clip_norm=None), trainer=trainer)
    stream = TokenStream(random_corpus(config), config, rank())
    module = TracedModel(config, follow)
    build_trainer(config, []).fit(module, datamodule=TokenData(stream))
    return module.trace


class _RecordingObjective(Objective):
    """Passes each micro-batch's routing out beside its sums, which is the only way out of a CUDA graph."""

    passes: list[dict[str, Tensor]]

    def statistics(self, output: DecoderOutput, batch: Batch) -> Sums:
        routing = zip(_RECORDED, (batch.inputs, output.stats.expert_ids, output.stats.dropped), strict=True)
        return super().statistics(output, batch) | {f"trace/{name}": tensor for name, tensor in routing}

    def totals(self, parts: Sequence[Sums]) -> StepTotals:
        self.passes = [{name: part.pop(f"trace/{name}").cpu() for name in _RECORDED} for part in parts]
        return super().totals(parts)

    def by_sequence(self, name: str, cp: int) -> BySequence:
        """Over all ranks: every `cp` have a part of each sequence, and a pipeline's stages have some layers each."""
        by_rank, record = gather_from_ranks(self.passes), BySequence()
        for first in range(0, len(by_rank), cp):
            for pieces in zip(*by_rank[first : first + cp], strict=True):
                inputs, whole = (
                    torch.cat([each[key] for each in pieces], axis) for key, axis in (("inputs", 1), (name, 2))
                )
                for sequence, layers in zip(_sequences(inputs), whole.unbind(1), strict=True):
                    record[sequence] = record[sequence] + layers if sequence in record else layers
        return record


class TracedModel(LanguageModel):
    def __init__(self, config: Config, follow: Trace | None) -> None:
        super().__init__(config, BYTE_VOCABULARY)
        self._outline = list(described_parameters(self.decoder))  # of which a pipeline leaves this rank some
        self.trace, self._leader = Trace(roles={each.name: each.role for each in self._outline}), follow
        self._slots, self._rerouted = 0, 0

    def configure_objective(self, kind: type[Objective] = _RecordingObjective) -> Objective:
        return super().configure_objective(kind)

    def on_train_start(self) -> None:
        generator, rate = torch.Generator().manual_seed(0), self.config.balance.bias_rate
        if rate and self.config.model.moe_layers:
            # As if some ten steps had moved them, though never so far that they alone would choose.
            noise = torch.stack([torch.randn(len(each), generator=generator) for each in self._biases()])
            self.biases.apply(min(10 * rate, 0.05) * noise.to(self.device), skip=self.guard.tripped)
        # Tokens that stay distinct. Otherwise deeper layers see nearly one vector, and the gradients of their queries
        # and keys are small differences of large numbers, which show bf16's rounding and no fault.
        with torch.no_grad():
            if self.decoder.embed_tokens is not None:
                self.decoder.embed_tokens.weight.mul_(_EMBEDDING_GAIN)
            # At an adapter's first B, 0, no gradient would reach its other factor.
            for parameter, noise in self._noise([each for each in self._outline if each.factor == "b"], generator):
                to_local(parameter).copy_(noise * _ADAPTER_GAIN / parameter.shape[-1] ** 0.5 / self.config.lora.scale)
        self._first_weights, self._first_biases = self._whole_weights(), self._biases()

    def forward(self, batch: Batch, with_routing: bool = False, **options: Any) -> DecoderOutput:
        if self._leader is None:
            return super().forward(batch, with_routing, **options)
        records = self._leader.choices, self._leader.drops
        replay = Replay(*(torch.stack([record[each] for each in _sequences(batch.inputs)], 1) for record in records))
        output = super().forward(batch, True, replay=replay)
        self._count_rerouted(output, batch)
        return output

    def _count_rerouted(self, output: DecoderOutput, batch: Batch) -> None:
        config, stats = self.config, output.stats
        by_layer = self.decoder.moe_layers(), output.routings, stats.expert_ids.flatten(1, 2), stats.dropped
        for layer, routing, given, dropped in zip(*by_layer, strict=True):
            if layer.router.table is None:
                own = choose(routing.logits, layer.router.selection_bias, config.router, config.topk)
            else:
                own = layer.router.table(batch.inputs.flatten())
            real = given < config.moe.num_experts
            self._slots += int(real.sum())
            self._rerouted += int((given[:, :, None] != own[:, None, :]).all(-1)[real].sum())
            if (capacity := expert_capacity(len(given), config.topk.k, config.moe)) is not None:
                own_drops = over_capacity(given, routing.weights, capacity, config.moe)
                self._rerouted += int((dropped.flatten(0, 1) != own_drops).sum())

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        own = {name: each.grad for name, each in self.decoder.named_parameters() if each.grad is not None}
        self.trace.gradients = _gather_whole(own)
        trained = [each for each in self._outline if each.name in self.trace.gradients]
        for parameter, noise in self._noise(trained, torch.Generator().manual_seed(0)):
            to_local(parameter.grad).copy_(noise.bfloat16())  # exact in any sum's dtype

    def _noise(self, wanted: Sequence[Described], generator: torch.Generator) -> Iterator[tuple[Any, Tensor]]:
        """The parameters that this rank holds, each with its shard of a draw that no layout changes."""
        held = dict(self.decoder.named_parameters())
        for each in wanted:
            whole = torch.randn(each.parameter.shape, generator=generator)
            if (parameter := held.get(each.name)) is not None:
                yield parameter, whole[_place(shard_offsets(parameter), to_local(parameter))]

    def on_train_batch_end(self, *_: Any) -> None:
        super().on_train_batch_end()
        trace = self.trace
        trace.metrics = {name: value for name, value in self.metrics.items() if name not in _TIMINGS}
        trace.updates = {name: whole - self._first_weights[name] for name, whole in self._whole_weights().items()}
        trace.bias_updates = self._biases() - self._first_biases
        with self.precision.installed():
            copies = self.precision.copies.items()
            trace.stale_copies = sum(not torch.equal(copy, master.to(copy.dtype)) for master, copy in copies)
        trace.rerouted = self._rerouted / max(self._slots, 1)
        recorded = cast(_RecordingObjective, self.objective)
        trace.choices, trace.drops = (recorded.by_sequence(name, self.config.parallel.cp) for name in _RECORDED[1:])
        self.trainer.should_stop = True

    def _whole_weights(self) -> dict[str, Tensor]:
        return _gather_whole(dict(self.decoder.named_parameters()))

    def _biases(self) -> Tensor:
        return self.biases.current().cpu()


def _sequences(inputs: Tensor) -> list[tuple[int, ...]]:
    return [tuple(row) for row in inputs.tolist()]


def _place(offsets: Sequence[int], shard: Tensor) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(offsets, shard.shape, strict=True))


def _gather_whole(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Those of all ranks, on the CPU. Every shard is used, so copies that disagree show up as NaN."""
    own = [(name, each.shape, shard_offsets(each), to_local(each).detach().cpu()) for name, each in tensors.items()]
    wholes, filled = dict[str, Tensor](), dict[str, Tensor]()
    for name, shape, offsets, shard in (each for shards in gather_from_ranks(own) for each in shards):
        if name not in wholes:
            wholes[name], filled[name] = torch.zeros(shape), torch.zeros(shape, dtype=torch.bool)
        if shard.numel():
            place = _place(offsets, shard)
            wholes[name][place] = shard.float().masked_fill(
                filled[name][place] & (wholes[name][place] != shard), torch.nan
            )
            filled[name][place] = True
    return wholes
