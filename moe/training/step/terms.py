"""The terms of the objective. Each is a sum over tokens, so that micro-batches and ranks add up."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor

from moe.config.balance import BalanceConfig
from moe.config.schema import Config
from moe.data.stream import Batch
from moe.model.decoder import Decoder, DecoderOutput
from moe.parallel.collectives import sum_within
from moe.parallel.meshes import ALONE, Groups
from moe.registry import LOSSES
from moe.routing.balance import aux_loss_sum
from moe.routing.stats import among_layers

Sums = dict[str, Tensor]
# The slots that chose each expert [L, E] in these micro-batches, on this rank and without gradients.
CountSlots = Callable[[Sequence[Batch]], Tensor]


class Term(ABC):
    """What a term changes between steps must change in place, since a CUDA graph may hold it."""

    name: str  # it is logged as train/NAME
    strength: str | None = None  # its coefficient among `BalanceConfig.strengths`; None is 1
    needs_routings = False
    needs_head = False  # which only the last stage of a pipeline has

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
    name, needs_head = "loss", True

    def tokens(self, batch: Batch) -> Tensor | None:
        return batch.counted

    def sums(self, output: DecoderOutput, batch: Batch) -> Tensor:
        return output.losses[0].total


class MtpLoss(Term):
    """The cross-entropy of the tokens further ahead, as one mean over all depths."""

    name, strength, needs_head = "mtp_loss", "mtp_coeff", True

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder

    def tokens(self, batch: Batch) -> Tensor:
        """[depths, B, S]"""
        return torch.stack(self._decoder.counted_ahead(batch.targets, batch.counted, batch.documents))

    def sums(self, output: DecoderOutput, batch: Batch) -> Tensor:
        return torch.stack([each.total for each in output.losses[1:]]).sum()


class AuxLoss(Term):
    """Over each sequence, or each micro-batch."""

    name, strength = "aux_loss", "aux_coeff"

    def __init__(self, balance: BalanceConfig, groups: Groups) -> None:
        self._balance, self._groups = balance, groups

    def sums(self, output: DecoderOutput, batch: Batch) -> Tensor:
        stats = output.stats
        if self._balance.scope == "sequence":
            return aux_loss_sum(self._counts(stats.counts), stats.score_sums).sum(1)
        return aux_loss_sum(self._counts(stats.counts.sum(1)), stats.score_sums.sum(1))

    def _counts(self, own: Tensor) -> Tensor:
        return sum_within(self._groups.sequence, own)


class GlobalAuxLoss(AuxLoss):
    """Its gradient needs the counts of the whole step, while the later micro-batches have yet to run.

    `exact` routes those ahead of time. `running` makes do with the micro-batches so far.
    """

    _known: Tensor | None = None  # [L, E]
    _open: Tensor  # [L, 1]: 1 while a micro-batch's counts in that layer are not among those yet, and 0 after

    def begin(self, micro_batches: Sequence[Batch], count_slots: CountSlots) -> None:
        if self._known is not None:
            self._known.zero_()
            self._open.fill_(1)
        if self._balance.needs_global_counts and self._balance.global_counts == "exact" and len(micro_batches) > 1:
            self._add(count_slots(micro_batches[1:]))

    def _counts(self, own: Tensor) -> Tensor:
        if not self._balance.needs_global_counts:
            return own
        added = self._add(own)
        if self._balance.global_counts == "exact":  # by layer, since a pipeline's stages come one at a time
            self._open.mul_(added.sum(1, keepdim=True) == 0)
        return cast(Tensor, self._known)

    def _add(self, own: Tensor) -> Tensor:
        if self._known is None:
            self._known, self._open = torch.zeros_like(own), own.new_ones(len(own), 1)
        added = sum_within(self._groups.peers, own) * self._open
        self._known.add_(added)
        return added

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
        if not output.routings:
            return torch.zeros_like(output.stats.z_sums[:, 0])
        losses = torch.stack([self._part.function(routing).float() for routing in output.routings])  # [L, T]
        own = (losses if batch.mask is None else losses.masked_fill(~batch.mask.flatten(), 0)).sum(1)
        return among_layers(own, output.layers_before, len(output.stats.tokens))


def terms_of(config: Config, decoder: Decoder, groups: Groups = ALONE) -> list[Term]:
    model = config.model
    return [
        CrossEntropy(),
        *([MtpLoss(decoder)] if model.mtp_depth else []),
        *(balance_terms(config.balance, groups) if model.moe_layers else []),
    ]


def balance_terms(balance: BalanceConfig, groups: Groups = ALONE) -> list[Term]:
    return [
        (GlobalAuxLoss if balance.scope == "global" else AuxLoss)(balance, groups),
        RegisteredLoss("z_loss", "z_coeff"),
        *(RegisteredLoss(name, name) for name in balance.losses),
    ]
