"""The objective of one optimizer step, and its gradient over micro-batches and ranks.

    objective = cross-entropy + aux_coeff * sum over layers of aux loss + z_coeff * sum over layers of z-loss

Every term is a sum over tokens divided by the real tokens of the **global** batch, and gradients are summed over
micro-batches and ranks. So nothing is an average of averages, and no factor depends on the layout.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from moe.config.balance import BalanceConfig
from moe.data.stream import Batch
from moe.parallel.collectives import sum_over_ranks
from moe.routing.balance import aux_loss_sum
from moe.routing.stats import RoutingStats
from moe.training.cuda_graph import CudaGraphStep

# A micro-batch -> its summed cross-entropy, and the statistics of its L MoE layers
Forward = Callable[[Batch], tuple[Tensor, RoutingStats]]


class StepTotals(NamedTuple):
    """Of the global batch; the same on every rank. The losses are unscaled."""

    loss: Tensor  # []
    aux_loss: Tensor  # [L]
    z_loss: Tensor  # [L]
    top_score: Tensor  # [L]: the mean over tokens of the largest normalised score
    counts: Tensor  # [L, E]
    dropped: Tensor  # []: slots, over all layers
    bytes_sent: Tensor  # []


def accumulate_gradients(
    forward: Forward,
    backward: Callable[[Tensor], None],
    micro_batches: Sequence[Batch],
    balance: BalanceConfig,
    replay: CudaGraphStep | None = None,
) -> StepTotals:
    """`replay` cannot serve the global aux loss, whose counts differ from one micro-batch to the next on the host."""
    tokens = sum_over_ranks(_total([batch.mask.sum() for batch in micro_batches])).clamp(min=1)
    global_counts = _GlobalCounts(forward, micro_batches, balance)

    def differentiate(tokens: Tensor, *batch: Tensor) -> list[Tensor]:
        loss, stats = forward(Batch(*batch))
        counts, score_sums, z_sum = stats.counts.sum(1), stats.score_sums.sum(1), stats.z_sums.sum(1)
        if balance.scope == "sequence":
            aux_sum = aux_loss_sum(stats.counts, stats.score_sums).sum(1)
        else:
            aux_sum = aux_loss_sum(global_counts.after(counts) if global_counts.needed else counts, score_sums)

        objective = loss
        for coefficient, term in ((balance.aux_coeff, aux_sum), (balance.z_coeff, z_sum)):
            if coefficient:
                objective = objective + coefficient * term.sum()
        backward(objective / tokens)
        sums = (loss, aux_sum, z_sum, stats.top_score_sums.sum(1), score_sums, counts)
        return [*(each.detach() for each in sums), stats.dropped.sum(), stats.bytes_sent.sum()]

    run = differentiate if replay is None else functools.partial(replay, differentiate)
    parts = [run(tokens, *batch) for batch in micro_batches]
    loss, aux_sum, z_sum, top_sum, score_sums, counts, dropped, bytes_sent = sum_columns(parts)
    if balance.scope == "global":  # exact, whatever estimate the gradient used
        aux_sum = aux_loss_sum(counts, score_sums)
    return StepTotals(loss / tokens, aux_sum / tokens, z_sum / tokens, top_sum / tokens, counts, dropped, bytes_sent)


class _GlobalCounts:
    """The counts [L, E] that the global aux loss uses while the step's later micro-batches have yet to run.

    `exact` routes those ahead of time, without gradients. `running` makes do with the micro-batches so far.
    """

    def __init__(self, forward: Forward, micro_batches: Sequence[Batch], balance: BalanceConfig) -> None:
        self.needed = balance.needs_global_counts
        self._exact, self._complete = balance.global_counts == "exact", False
        self._counts: Tensor | int = 0
        if self.needed and self._exact and len(micro_batches) > 1:
            with torch.no_grad():
                self._counts = sum_over_ranks(_total([forward(batch)[1].counts.sum(1) for batch in micro_batches[1:]]))

    def after(self, counts: Tensor) -> Tensor:
        """Takes this rank's counts of the next micro-batch."""
        if not self._complete:
            self._counts = self._counts + sum_over_ranks(counts)
            self._complete = self._exact
        return torch.as_tensor(self._counts)


def sum_columns(rows: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """Each micro-batch's row of tensors -> their sums over the micro-batches of all ranks."""
    return [sum_over_ranks(_total(column)) for column in zip(*rows, strict=True)]


def _total(parts: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(parts)).sum(0)
