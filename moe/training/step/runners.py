"""Running an objective over a step's micro-batches. A runner knows none of its terms."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from moe.data.stream import Batch
from moe.errors import UserError
from moe.model.decoder import Decoder
from moe.parallel.collectives import gather_from_ranks, sum_over_ranks
from moe.parallel.dispatch import BoundedDispatcher
from moe.parallel.keeping import Keeper
from moe.training.step.objective import Objective, StepTotals, Work
from moe.training.step.terms import Sums

log = logging.getLogger(__name__)


class EagerStep:
    def __call__(self, objective: Objective, step: int, micro_batches: Sequence[Batch]) -> StepTotals:
        objective.begin(step, micro_batches, self.run)
        return objective.totals([self.run(objective.differentiate, batch) for batch in micro_batches])

    def run(self, work: Work, batch: Batch) -> Sums:
        return work(batch)

    def make_room(self) -> None:
        """For other work on the device, such as validation. Every rank calls it together."""


class KeepingStep(EagerStep):
    """Gathers sharded weights once for all the micro-batches, which `passes` runs."""

    def __init__(self, keeper: Keeper, passes: EagerStep) -> None:
        self._keeper, self._passes = keeper, passes

    def __call__(self, objective: Objective, step: int, micro_batches: Sequence[Batch]) -> StepTotals:
        run = self._passes.run
        with self._keeper.step():
            objective.begin(step, micro_batches, run)
            parts = [run(objective.differentiate, batch) for batch in micro_batches[:-1]]
            self._keeper.before_last_backward()
            parts.append(run(objective.differentiate, micro_batches[-1]))
        return objective.totals(parts)

    def make_room(self) -> None:
        self._passes.make_room()


class BoundedStep(EagerStep):
    """Trusts that every rank's slots fit its buffers, and looks once, after the step. If any did not, all run it again.

    Overflows come in spells. So the steps after one count their slots, until there is one that would have fitted.
    Those wait for the device, and so go to `eager`.
    """

    def __init__(
        self, fast: EagerStep, eager: EagerStep, decoder: Decoder, max_load: float, device: torch.device
    ) -> None:
        self._fast, self._eager, self._decoder, self._max_load = fast, eager, decoder, max_load
        dispatchers: list[Any] = [layer.dispatcher for layer in decoder.moe_layers()]
        self._dispatchers: list[BoundedDispatcher] = [getattr(each, "inner", each) for each in dispatchers]
        self._overflowed = torch.zeros((), dtype=torch.bool, device=device)
        self._trusting = True
        for dispatcher in self._dispatchers:
            dispatcher.overflowed = self._overflowed

    def __call__(self, objective: Objective, step: int, micro_batches: Sequence[Batch]) -> StepTotals:
        self._overflowed.zero_()
        self._trust(self._trusting)
        totals = (self._fast if self._trusting else self._eager)(objective, step, micro_batches)
        self._trust(False)  # validation cannot be repeated
        trusted, self._trusting = self._trusting, not sum_over_ranks(self._overflowed.int())
        if self._trusting or not trusted:
            return totals
        log.info(
            f"Step {step} gave a rank more than parallel.max_load={self._max_load} times its share of "
            "the slots. It is run again with larger buffers, which the next steps keep while they need them."
        )
        self._decoder.zero_grad()
        self.make_room()
        return self._eager(objective, step, micro_batches)

    def make_room(self) -> None:
        self._fast.make_room()

    def _trust(self, trusting: bool) -> None:
        for dispatcher in self._dispatchers:
            dispatcher.trusting = trusting


@dataclass
class _Recording:
    batch: Batch  # where the graph reads its input
    graph: torch.cuda.CUDAGraph | None = None
    sums: Sums = field(default_factory=dict)  # where it writes its results


class CudaGraphStep(EagerStep):
    """Runs each kind of work once, records it the second time, and from then on launches that record.

    The GPU then never waits for a micro-batch's many launches. The work may change only tensors that stay where they
    are, and the memory that it uses stays set aside.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)  # the default stream cannot be recorded
        self._recordings: dict[Work, _Recording] = {}

    def run(self, work: Work, batch: Batch) -> Sums:
        if work not in self._recordings:
            self._recordings[work] = recording = _Recording(batch.map(torch.clone))
            sums = self._warm_up(work, recording.batch)
        else:
            recording = self._recordings[work]
            for fixed, given in zip(recording.batch, batch, strict=True):
                if fixed is not None and given is not None:
                    fixed.copy_(given)
            (recording.graph or self._record(work, recording)).replay()
            sums = recording.sums
        return {name: tensor.clone() for name, tensor in sums.items()}  # at once, since the graphs share their memory

    def make_room(self) -> None:
        """Recording anew takes as long as many steps of a small model, so it is done only where memory is short.

        Then every rank does it: NCCL requires that ranks launch graphs which they have recorded together.
        """
        is_short = torch.cuda.mem_get_info(self._device)[0] < torch.cuda.memory_reserved(self._device)
        if any(gather_from_ranks(is_short)):
            for recording in self._recordings.values():
                recording.graph, recording.sums = None, {}

    def _warm_up(self, work: Work, batch: Batch) -> Sums:
        """Compiling and tuning wait for the GPU, and so cannot be recorded."""
        main = torch.cuda.current_stream()
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            sums = work(batch)
        main.wait_stream(self._stream)
        return sums

    def _record(self, work: Work, recording: _Recording) -> torch.cuda.CUDAGraph:
        pool = next((other.graph.pool() for other in self._recordings.values() if other.graph), None)
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(graph, pool=pool, stream=self._stream):
                recording.sums = work(recording.batch)
        except RuntimeError as error:
            if "captur" not in str(error):
                raise
            raise UserError(
                f"A micro-batch cannot be recorded as a CUDA graph: {str(error).splitlines()[0]}\n"
                "Something in it waits for the GPU, as `.item()` does. Set trainer.cuda_graph=false."
            ) from error
        recording.graph = graph
        return graph
