"""Adding up a model's loss and expert load on held-out text, by source. Validation and `moe eval` share it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from moe.data.corpus import Corpus
from moe.data.stream import Batch
from moe.model.decoder import DecoderOutput
from moe.parallel.collectives import sum_over_ranks


class Score(NamedTuple):
    nats: float
    tokens: int  # that count in the loss
    bytes: int  # of their text in UTF-8
    counts: Tensor  # [L, E]: the slots of all real tokens

    @property
    def loss(self) -> float:
        return self.nats / max(1, self.tokens)

    @property
    def bits_per_byte(self) -> float:
        return self.nats / math.log(2) / max(1, self.bytes)


class Scorer:
    def __init__(self, corpus: Corpus, device: torch.device) -> None:
        self._sources = torch.arange(len(corpus.sources), device=device)
        self._bytes = torch.from_numpy(corpus.tokenizer.byte_lengths).to(device)
        self._wide = torch.float32 if device.type == "npu" else torch.float64  # an NPU has no fp64
        self._totals: list[Tensor] = []  # the fields of `Score`, each with a leading axis of sources

    def add(self, output: DecoderOutput, batch: Batch) -> Tensor:
        """Returns each token's loss [B, S]. It does not wait for the device."""
        counted, sources = batch.counted, batch.sources
        assert counted is not None and sources is not None
        if output.hidden is None:
            losses = output.losses[0].by_token
        else:  # a later stage of the pipeline scores these tokens
            losses, counted = torch.zeros_like(counted, dtype=torch.float32), torch.zeros_like(counted)
        counts = output.stats.counts
        by_row = losses.to(self._wide).sum(1), counted.sum(1), (self._bytes[batch.targets] * counted).sum(1)
        belongs = self._sources[:, None] == sources  # adding floats by index has no fixed order on a GPU
        parts = [torch.where(belongs, each, 0).sum(1) for each in by_row]
        parts.append(counts.new_zeros(len(belongs), *counts[:, 0].shape).index_add_(0, sources, counts.transpose(0, 1)))
        self._totals = (
            [total + part for total, part in zip(self._totals, parts, strict=True)] if self._totals else parts
        )
        return losses

    def scores(self) -> list[Score]:
        """Of each source, over all ranks, which call it together."""
        *sums, counts = (sum_over_ranks(total).cpu() for total in self._totals)
        return list(map(Score, *(each.tolist() for each in sums), counts))
