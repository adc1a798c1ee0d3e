"""The terms of the objective. Each is a sum over tokens, so that micro-batches and ranks add up."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from moe.config.balance import BalanceConfig
from moe.config.schema import Config
from moe.data.stream import Batch
from moe.kernels.policy import KernelPolicy
from moe.model.decoder import DecoderOutput
from moe.model.loss import cross_entropy_sum
from moe.model.mtp import ahead
from moe.parallel.collectives import sum_over_ranks
from moe.registry import LOSSES
from moe.routing.balance import aux_loss_sum

Sums = dict[str, Tensor]
# The slots that chose each expert [L, E] in these micro-batches, on this rank and without gradients.
CountSlots = Callable[[Sequence[Batch]], Tensor]


class Term(ABC):
    """What a term changes between steps must change in place, since a CUDA graph may hold it."""

    name: str  # it is logged as train/NAME
    strength: str | None = None  # its coefficient among `BalanceConfig.strengths`; None is 1
    needs_routings = False

    def tokens(self, batch: Batch) -> Tensor | None:
        """Those that it is a mean over; None is all."""
        return batch.mask

    def begin(self, micro_batches: Sequence[Batch], count_slots: CountSlots) -> None:  # noqa: B027
        """Before a step's first micro-batch."""

    @abstractmethod
    def sums(self, output: DecoderOutput, batch: Batch) -> Tensor:
        """Over one micro-batch's tokens: a scalar, or one for each MoE layer."""

    def total(self, sums: Sums) -> Tensor:
        """What is logged, before the division by the tokens, from everything that the global batch has summed."""
        return sums[self.name]


class CrossEntropy(Term):
    name = "loss"

    def __init__(self, kernels: KernelPolicy) -> None:
        self._kernels = kernels

    def tokens(self, batch: Batch) -> Tensor | None:
        return batch.counted

    def sums(self, output: DecoderOutput, batch: Batch) -> Tensor:
        return cross_entropy_sum(output.logits, batch.targets, batch.counted, self._kernels)


class MtpLoss(Term):
    """The cross-entropy of the tokens further ahead, as one mean over all depths."""

    name, strength = "mtp_loss", "mtp_coeff"

    def __init__(self, depth: int, kernels: KernelPolicy) -> None:
        self._depths, self._kernels = range(1, depth + 1), kernels

    def tokens(self, batch: Batch) -> Tensor:
        """[depths, B, S]"""
        counted = torch.ones_like(batch.targets, dtype=torch.bool) if batch.counted is None else batch.counted
        return torch.stack([ahead(counted, depth, batch.documents) for depth in self._depths])

    def sums(self, output: DecoderOutput, batch: Batch) -> Tensor:
        sums = [
            cross_entropy_sum(logits, ahead(batch.targets, depth, None), counted, self._kernels)
            for depth, logits, counted in zip(self._depths, output.mtp_logits, self.tokens(batch), strict=True)
        ]
        return torch.stack(sums).sum()


class AuxLoss(Term):
    """Over each sequence, or each micro-batch."""

    name, strength = "aux_loss", "aux_coeff"

    def __init__(self, balance: BalanceConfig) -> None:
        self._balance = balance

    def sums(self, output: DecoderOutput, batch: Batch) -> Tensor:
        stats = output.stats
        if self._balance.scope == "sequence":
            return aux_loss_sum(stats.counts, stats.score_sums).sum(1)
        return aux_loss_sum(self._counts(stats.counts.sum(1)), stats.score_sums.sum(1))

    def _counts(self, own: Tensor) -> Tensor:
        return own


class GlobalAuxLoss(AuxLoss):
    """Its gradient needs the counts of the whole step, while the later micro-batches have yet to run.

    `exact` routes those ahead of time. `running` makes do with the micro-batches so far.
    """

    _known: Tensor | None = None  # [L, E]
    _open: Tensor  # 1 while a micro-batch's counts are not among those yet, and 0 after

    def begin(self, micro_batches: Sequence[Batch], count_slots: CountSlots) -> None:
        if self._known is not None:
            self._known.zero_()
            self._open.fill_(1)
        if self._balance.needs_global_counts and self._balance.global_counts == "exact" and len(micro_batches) > 1:
            self._add(count_slots(micro_batches[1:]))

    def _counts(self, own: Tensor) -> Tensor:
        if not self._balance.needs_global_counts:
            return own
        known = self._add(own)
        if self._balance.global_counts == "exact":
            self._open.zero_()
        return known

    def _add(self, own: Tensor) -> Tensor:
        if self._known is None:
            self._known, self._open = torch.zeros_like(own), own.new_ones(())
        return self._known.add_(sum_over_ranks(own) * self._open)

    def total(self, sums: Sums) -> Tensor:
        """Exact, whatever estimate the gradient used."""
        return aux_loss_sum(sums["stats/counts"], sums["stats/score_sums"])


class RegisteredLoss(Term):
    def __init__(self, name: str, strength: str) -> None:
        self.name, self.strength, self._part = name, strength, LOSSES[name]
        self.needs_routings = self._part.summed_in is None

    def sums(self, output: DecoderOutput, batch: Batch) -> Tensor:
        if self._part.summed_in is not None:
            return getattr(output.stats, self._part.summed_in).sum(1)
        losses = torch.stack([self._part.function(routing).float() for routing in output.routings])  # [L, T]
        return (losses if batch.mask is None else losses.masked_fill(~batch.mask.flatten(), 0)).sum(1)


def terms_of(config: Config, kernels: KernelPolicy) -> list[Term]:
    model = config.model
    return [
        CrossEntropy(kernels),
        *([MtpLoss(model.mtp_depth, kernels)] if model.mtp_depth else []),
        *(balance_terms(config.balance) if model.moe_layers else []),
    ]


def balance_terms(balance: BalanceConfig) -> list[Term]:
    return [
        GlobalAuxLoss(balance) if balance.scope == "global" else AuxLoss(balance),
        RegisteredLoss("z_loss", "z_coeff"),
        *(RegisteredLoss(name, name) for name in balance.losses),
    ]
