"""The token stream. The seed, the stage and the step fix a global batch; ranks and micro-batches only slice it."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from moe.config.schema import Config
from moe.data.batch import Batch, collate
from moe.data.corpus import Corpus
from moe.data.mixing import Interleaving
from moe.data.sequences import Row
from moe.data.shuffle import shuffled

__all__ = ["Batch", "Consumed", "TokenStream"]


@dataclass(frozen=True)
class Consumed:
    """What a run has trained on up to a step, in tokens. A sequence counts whole, with any padding."""

    step: int = 0
    tokens: int = 0
    by_name: dict[str, int] = field(default_factory=dict)  # of each source of a mix
    by_fingerprint: dict[str, int] = field(default_factory=dict)  # by which a source finds its place under any name


@dataclass(frozen=True)
class TokenStream:
    """This rank's share of each global batch after step `done`.

    A stage is a stretch of steps with the same data, sequence length and batch size. `earlier` is what came before it.
    """

    corpus: Corpus
    config: Config
    rank: int = 0
    done: int = 0
    earlier: Consumed = field(default_factory=Consumed)

    def __len__(self) -> int:
        return self.config.trainer.max_steps - self.done

    def __iter__(self) -> Iterator[Batch]:
        return map(self.batch, range(self.done + 1, self.config.trainer.max_steps + 1))

    def batch(self, step: int) -> Batch:
        layout = self.config.layout
        share = self.config.data.global_batch // layout.data_ranks
        first = self._sequences_in_stage(step - 1) + layout.data_rank(self.rank) * share
        return self._collate([self._row(position) for position in range(first, first + share)], share, self._has_chats)

    def consumed(self, step: int) -> Consumed:
        earlier, length, sequences = self.earlier, self.config.data.seq_len, self._sequences_in_stage(step)
        by_name, by_fingerprint = Counter(earlier.by_name), Counter(earlier.by_fingerprint)
        for source, count in zip(self.corpus.sources, self._interleaving.counts(sequences), strict=True):
            by_fingerprint[source.fingerprint] += count * length
            if source.name is not None:
                by_name[source.name] += count * length
        return Consumed(step, earlier.tokens + sequences * length, dict(by_name), dict(by_fingerprint))

    def validation(self) -> Iterator[Batch]:
        """Micro-batches that hold each validation token once over all ranks, padded so that ranks run equally many."""
        size, sources, layout = self.config.micro_batch, self.corpus.sources, self.config.layout
        places = ((number, index) for number in range(len(sources)) for index in self._validated(number))
        while together := list(itertools.islice(places, size * layout.data_ranks)):
            own = together[layout.data_rank(self.rank) * size :][:size]
            rows = [sources[number].validation.row(index) for number, index in own]
            batch = self._collate(rows, size, padded=True)
            yield batch._replace(sources=torch.tensor([number for number, _ in own] + [0] * (size - len(own))))

    def _collate(self, rows: list[Row], size: int, padded: bool) -> Batch:
        whole = collate(rows, size, self.config.data.seq_len, padded=padded, packed=self._packed)
        cp = self.config.parallel.cp
        return whole.part(self.rank % cp, cp)

    def _validated(self, number: int) -> Iterator[int]:
        """Evenly spaced sequences of that source, within its part of `data.max_val_tokens`."""
        data, available = self.config.data, len(self.corpus.sources[number].validation)
        most = (
            available
            if data.max_val_tokens is None
            else data.max_val_tokens // data.seq_len // len(self.corpus.sources)
        )
        count = min(available, max(1, most))
        return (index * available // count for index in range(count))

    def _row(self, position: int) -> Row:
        """Each epoch of a source visits every sequence of it once, in an order of its own."""
        number, before = self._interleaving.locate(position)
        source = self.corpus.sources[number]
        before += self.earlier.by_fingerprint.get(source.fingerprint, 0) // self.config.data.seq_len
        epoch, index = divmod(before, source.train.epoch)
        return source.train.row(shuffled(index, source.train.epoch, f"{self.config.seed}/{epoch}"))

    def _sequences_in_stage(self, step: int) -> int:
        return (step - self.earlier.step) * self.config.data.global_batch

    @functools.cached_property
    def _interleaving(self) -> Interleaving:
        return Interleaving([source.weight for source in self.corpus.sources])

    @functools.cached_property
    def _has_chats(self) -> bool:
        return self.config.data.has_chats

    @property
    def _packed(self) -> bool:
        return self._has_chats or self.config.data.document_mask
