"""What an optimizer step minimises: a list of terms, each times its coefficient and summed over the layers.

Every term is a sum over tokens divided by those of the **global** batch, and gradients are summed over micro-batches
and ranks. So nothing is an average of averages, and no factor depends on the layout.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from moe.config.balance import BalanceConfig
from moe.data.stream import Batch
from moe.model.decoder import DecoderOutput
from moe.parallel.collectives import sum_over_ranks, sum_within
from moe.parallel.meshes import ALONE, Groups
from moe.training.step.bias import BiasUpdate
from moe.training.step.terms import Sums, Term

Work = Callable[[Batch], Sums]


class Forward(Protocol):
    def __call__(self, batch: Batch, with_routing: bool = False, **part: Any) -> DecoderOutput: ...


class StepTotals(NamedTuple):
    """Of the global batch; the same on every rank."""

    terms: dict[str, Tensor]  # unscaled means over the tokens, each [] or [L]
    top_score: Tensor  # [L]: the mean over tokens of the largest normalised score
    counts: Tensor  # [L, E]
    dropped: Tensor  # []: slots, over all layers
    bytes_sent: Tensor  # []


class Objective:
    """A runner calls `begin`, then `differentiate` or `evaluate` on each micro-batch, then `totals`."""

    def __init__(
        self,
        terms: Sequence[Term],
        balance: BalanceConfig,
        forward: Forward,
        backward: Callable[[Tensor], None],
        device: torch.device,
        bias_update: BiasUpdate | None = None,
        groups: Groups = ALONE,
    ) -> None:
        self._peers = groups.peers
        self._observer = bias_update if bias_update is not None and bias_update.needs_routings else None
        self._needs_routings = self._observer is not None or any(term.needs_routings for term in terms)
        self.terms, self._balance, self._forward, self._backward = terms, balance, forward, backward
        self._tokens = torch.ones(len(terms), dtype=torch.int64, device=device)  # that each term is a mean over
        # Each coefficient over those tokens. On the device, where a CUDA graph reads this step's.
        self._scales = torch.zeros(len(terms), device=device)
        self._trained = [term.strength is None or balance.strengths[term.strength] != 0 for term in terms]

    def begin(self, step: int, micro_batches: Sequence[Batch], run: Callable[[Work, Batch], Sums]) -> None:
        """A term that needs a pass of its own makes it through `run`."""

        def count_slots(batches: Sequence[Batch]) -> Tensor:
            return _stacked_sum([run(self._count_slots, batch)["counts"] for batch in batches])

        if self._observer is not None:
            self._observer.begin()
        own = [_stacked_sum([count_tokens(each, term.tokens(each)) for each in micro_batches]) for term in self.terms]
        self._tokens = sum_within(self._peers, torch.stack(own)).clamp(min=1)
        for term, scale, tokens in zip(self.terms, self._scales, self._tokens, strict=True):
            scale.copy_((1.0 if term.strength is None else self._balance.strength(term.strength, step)) / tokens)
            term.begin(micro_batches, count_slots)

    def differentiate(self, batch: Batch) -> Sums:
        """Adds one micro-batch's gradient, and returns what it adds to the totals."""
        loss, sums, _ = self.evaluate(batch)
        self._backward(loss)
        return sums

    def evaluate(self, batch: Batch, **part: Any) -> tuple[Tensor, Sums, Tensor | None]:
        """What a micro-batch adds to the loss and to the totals, and what a `part` of the decoder hands on."""
        output = self._forward(batch, self._needs_routings, **part)
        if self._observer is not None:
            self._observer.observe(output)
        sums = {
            term.name: self._scales.new_zeros(())
            if term.needs_head and output.hidden is not None
            else term.sums(output, batch)
            for term in self.terms
        }
        scaled = zip(self._trained, self._scales, sums.values(), strict=True)
        loss = _stacked_sum([scale * each.sum() for trained, scale, each in scaled if trained])
        return (
            loss,
            {name: each.detach() for name, each in (sums | self.statistics(output, batch)).items()},
            output.hidden,
        )

    def statistics(self, output: DecoderOutput, batch: Batch) -> Sums:
        stats = output.stats
        return {
            "stats/counts": stats.counts.sum(1),
            "stats/score_sums": stats.score_sums.sum(1),
            "stats/top_score_sums": stats.top_score_sums.sum(1),
            "stats/tokens": stats.tokens.sum(1),
            "stats/dropped": stats.dropped.sum(),
            "stats/bytes_sent": stats.bytes_sent.sum(),
        }

    def totals(self, parts: Sequence[Sums]) -> StepTotals:
        sums = _add_up(parts)
        terms = {term.name: term.total(sums) / tokens for term, tokens in zip(self.terms, self._tokens, strict=True)}
        top_score = sums["stats/top_score_sums"] / sums["stats/tokens"].clamp(min=1)
        return StepTotals(terms, top_score, sums["stats/counts"], sums["stats/dropped"], sums["stats/bytes_sent"])

    @torch.no_grad()
    def _count_slots(self, batch: Batch) -> Sums:
        return {"counts": self._forward(batch).stats.counts.sum(1)}


def count_tokens(batch: Batch, mask: Tensor | None) -> Tensor:
    if mask is None:
        return torch.full((), batch.inputs.shape[:2].numel(), device=batch.inputs.device)
    return mask.sum()


def _add_up(parts: Sequence[Sums]) -> Sums:
    """Over the micro-batches of all ranks."""
    return {name: sum_over_ranks(_stacked_sum([part[name] for part in parts])) for name in parts[0]}


def _stacked_sum(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.stack(list(parts)).sum(0)
