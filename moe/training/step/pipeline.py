"""Pipeline parallelism: the passes of a decoder whose blocks lie on several ranks.

A stage hands on its hidden states and the loss so far, which is how the balance losses of early layers get a gradient.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B

from moe.config.schema import Config
from moe.data.stream import Batch
from moe.errors import UserError
from moe.model.decoder import Decoder, DecoderOutput
from moe.parallel.dtensor import to_local
from moe.parallel.keeping import Keeper
from moe.routing.stats import RoutingStats
from moe.training.precision import DTYPES
from moe.training.step.objective import Objective, StepTotals
from moe.training.step.runners import EagerStep
from moe.training.step.terms import Sums


class Pipeline:
    """Stands in for the decoder of a rank that holds only `decoder.parts`."""

    def __init__(self, config: Config, decoder: Decoder, ranks: dist.ProcessGroup, device: torch.device) -> None:
        self.config, self.decoder, self.ranks, self.device = config, decoder, ranks, device
        self.wire = torch.device("cpu") if dist.get_backend(ranks) == "gloo" else device  # gloo sends from the host
        self._width, self._dtype = config.model.hidden, DTYPES[config.trainer.precision]

    def __call__(self, tokens: Tensor, **options: Any) -> DecoderOutput:
        """One `part`. Without one, a pass through all stages with no gradient, and what this rank saw of it."""
        if "part" in options:
            return self.decoder(tokens, **options)
        size, rank, outputs = self.ranks.size(), self.ranks.rank(), []
        for part in self.decoder.parts:
            hidden = self._receive(self.hidden_states(*tokens.shape), (rank - 1) % size) if part.start else None
            outputs.append(output := self.decoder(tokens, **options, part=part, hidden=hidden))
            if output.hidden is not None:
                self._send(output.hidden, (rank + 1) % size)
        fields = zip(*(output.stats for output in outputs), strict=True)
        return outputs[-1]._replace(stats=RoutingStats(*(sum(rest, first) for first, *rest in fields)))

    def hidden_states(self, sequences: int, length: int) -> Tensor:
        """Room for them between two stages."""
        return torch.empty(sequences, length, self._width, dtype=self._dtype, device=self.wire)

    def sum_embedding_gradients(self) -> None:
        """Where the last rank has a copy of the first one's embedding. The two then take the same step."""
        embedding, last = self.decoder.embed_tokens, self.ranks.size() - 1
        if embedding is None or embedding.weight.grad is None or not self.config.model.embeds_twice:
            return
        own = to_local(embedding.weight.grad)
        if self.ranks.rank() == last:
            self._send(own.add_(self._receive(torch.empty_like(own, device=self.wire), 0)), 0)
        else:
            self._send(own, last)
            own.copy_(self._receive(torch.empty_like(own, device=self.wire), last))

    def _send(self, tensor: Tensor, to: int) -> None:
        dist.send(tensor.to(self.wire).contiguous(), group=self.ranks, group_dst=to)

    def _receive(self, room: Tensor, source: int) -> Tensor:
        dist.recv(room, group=self.ranks, group_src=source)
        return room.to(self.device)


class _Stage(nn.Module):
    """What PyTorch's schedule calls for each micro-batch in turn. It owns no weights, so FSDP2 is left to us."""

    micro_batches: Iterator[Batch]

    def __init__(self, compute: Callable[..., tuple[Tensor, ...]]) -> None:
        super().__init__()
        self._compute = compute

    def forward(self, *message: Tensor) -> tuple[Tensor, ...]:
        return self._compute(self, next(self.micro_batches), *message)


class PipelineStep(EagerStep):
    """1F1B, which is interleaved where a rank has several stages."""

    def __init__(self, pipeline: Pipeline, keeper: Keeper | None) -> None:
        self._pipeline, self._keeper = pipeline, keeper
        config, ranks = pipeline.config, pipeline.ranks
        # With examples of its messages, the schedule makes no extra pass to learn their shapes.
        loss = torch.zeros(1, device=pipeline.wire)
        hidden = pipeline.hidden_states(config.micro_batch, config.own_length)
        message = loss.clone().requires_grad_(), hidden.requires_grad_()
        self._parts = {_Stage(self._compute): part for part in pipeline.decoder.parts}
        count = config.parallel.stages
        stages: list[Any] = [
            PipelineStage(
                stage,
                number,
                count,
                pipeline.wire,
                input_args=message if number else (loss,),
                output_args=message if number < count - 1 else message[:1],
                group=ranks,
            )
            for stage, number in zip(self._parts, range(ranks.rank(), count, ranks.size()), strict=True)
        ]
        kind: Any = Schedule1F1B if len(stages) == 1 else ScheduleInterleaved1F1B
        own = stages[0] if len(stages) == 1 else stages
        self._schedule = kind(own, config.micro_batches, lambda message, _: message[0].sum(), scale_grads=False)

    def __call__(self, objective: Objective, step: int, micro_batches: Sequence[Batch]) -> StepTotals:
        self._objective, self._last_batch, self._sums = objective, micro_batches[-1], list[Sums]()
        for stage in self._parts:
            stage.micro_batches = iter(micro_batches)
        zeros = torch.zeros(len(micro_batches), device=self._pipeline.wire)
        with self._keeper.step() if self._keeper else contextlib.nullcontext(), _causes_raised():
            objective.begin(step, micro_batches, self.run)
            self._schedule.step(*([zeros] if self._pipeline.ranks.rank() == 0 else []), target=zeros)
        self._pipeline.sum_embedding_gradients()
        return objective.totals(self._sums)

    def _compute(self, stage: _Stage, batch: Batch, loss: Tensor, hidden: Tensor | None = None) -> tuple[Tensor, ...]:
        pipeline, part, keeper = self._pipeline, self._parts[stage], self._keeper
        own, sums, hidden = self._objective.evaluate(
            batch, part=part, hidden=None if hidden is None else hidden.to(pipeline.device)
        )
        self._sums.append(sums)
        loss = (loss + own.to(pipeline.wire)).requires_grad_()  # a first stage may have nothing to add to it
        if keeper:  # each of a rank's stages has a last backward pass of its own, and the first stage's ends the step
            is_last = batch is self._last_batch
            ends = is_last and part == pipeline.decoder.parts[0]
            loss.register_hook(lambda _: keeper.before_last_backward() if ends else keeper.sum_over_copies(is_last))
        return (loss,) if hidden is None else (loss, hidden.to(pipeline.wire).contiguous())


@contextlib.contextmanager
def _causes_raised() -> Iterator[None]:
    """The schedule wraps whatever a stage raises, which would hide the errors that we explain."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error.__cause__, UserError | torch.OutOfMemoryError):
            raise error.__cause__ from None
        raise
