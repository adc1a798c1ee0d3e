"""Recording one optimizer step of the real trainer: its losses, raw gradients, update and routing."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from moe.config.schema import Config
from moe.data.stream import Batch, TokenStream
from moe.data.tokenizer import BYTE_VOCABULARY
from moe.model.decoder import DecoderOutput, Replay
from moe.model.roles import described_parameters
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

    trace: Trace

    def statistics(self, output: DecoderOutput, batch: Batch) -> Sums:
        routing = {"inputs": batch.inputs, "expert_ids": output.stats.expert_ids, "dropped": output.stats.dropped}
        return super().statistics(output, batch) | {f"trace/{name}": tensor for name, tensor in routing.items()}

    def totals(self, parts: Sequence[Sums]) -> StepTotals:
        for part in parts:
            sequences = _sequences(part.pop("trace/inputs"))
            for name, record in (("expert_ids", self.trace.choices), ("dropped", self.trace.drops)):
                record.update(zip(sequences, part.pop(f"trace/{name}").cpu().unbind(1), strict=True))
        return super().totals(parts)


class TracedModel(LanguageModel):
    def __init__(self, config: Config, follow: Trace | None) -> None:
        super().__init__(config, BYTE_VOCABULARY)
        self.trace, self._leader = Trace(), follow
        self._slots, self._rerouted = 0, 0

    def configure_objective(self, kind: type[Objective] = _RecordingObjective) -> Objective:
        objective: Any = super().configure_objective(kind)
        objective.trace = self.trace
        return objective

    def on_train_start(self) -> None:
        generator, rate = torch.Generator().manual_seed(0), self.config.balance.bias_rate
        for layer in self.decoder.moe_layers():
            bias = layer.router.selection_bias
            if rate:  # as if some ten steps had moved it, though never so far that it alone would choose
                bias.copy_(min(10 * rate, 0.05) * torch.randn(len(bias), generator=generator))
        # Tokens that stay distinct. Otherwise deeper layers see nearly one vector, and the gradients of their queries
        # and keys are small differences of large numbers, which show bf16's rounding and no fault.
        with torch.no_grad():
            self.decoder.embed_tokens.weight.mul_(_EMBEDDING_GAIN)
            for each in described_parameters(self.decoder):
                if each.factor == "b":  # at its first value, 0, no gradient would reach the other factor
                    shard, shape = to_local(each.parameter), each.parameter.shape
                    whole = torch.randn(shape, generator=generator) * _ADAPTER_GAIN / shape[-1] ** 0.5
                    shard.copy_(whole[_place(shard_offsets(each.parameter), shard)] / self.config.lora.scale)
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
        generator = torch.Generator().manual_seed(0)
        for name, parameter, role, *_ in described_parameters(self.decoder):
            self.trace.roles[name] = role
            if parameter.grad is not None:
                self.trace.gradients[name] = _gather_whole(parameter.grad)
                whole = torch.randn(parameter.shape, generator=generator).bfloat16()  # exact in any sum's dtype
                to_local(parameter.grad).copy_(whole[_place(shard_offsets(parameter), to_local(parameter))])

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
        trace.choices, trace.drops = (
            {sequence: value for part in gather_from_ranks(own) for sequence, value in part.items()}
            for own in (trace.choices, trace.drops)
        )
        self.trainer.should_stop = True

    def _whole_weights(self) -> dict[str, Tensor]:
        return {name: _gather_whole(parameter) for name, parameter in self.decoder.named_parameters()}

    def _biases(self) -> Tensor:
        return self.decoder.selection_biases().cpu()


def _sequences(inputs: Tensor) -> list[tuple[int, ...]]:
    return [tuple(row) for row in inputs.tolist()]


def _place(offsets: Sequence[int], shard: Tensor) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(offsets, shard.shape, strict=True))


def _gather_whole(tensor: Tensor) -> Tensor:
    """On the CPU. Every rank's shard is used, so copies that disagree show up as NaN."""
    if not isinstance(tensor, DTensor):
        return tensor.detach().to("cpu", torch.float32, copy=True)
    whole, filled = torch.zeros(tensor.shape), torch.zeros(tensor.shape, dtype=torch.bool)
    for offsets, shard in gather_from_ranks((shard_offsets(tensor), to_local(tensor).detach().cpu())):
        place = _place(offsets, shard)
        if shard.numel():
            whole[place] = shard.masked_fill(filled[place] & (whole[place] != shard), torch.nan)
            filled[place] = True
    return whole
