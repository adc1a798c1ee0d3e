"""The token stream. The seed and the step fix a global batch; ranks and micro-batches only slice it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moe.config.schema import Config
from moe.data.corpus import Corpus, Tokens
from moe.data.shuffle import shuffled


class Batch(NamedTuple):
    """Every field is [B, S]. A stream gives all its batches the same fields, as a CUDA graph needs."""

    inputs: Tensor
    targets: Tensor
    mask: Tensor | None = None  # false at padding, which ends its sequence and is not routed; None has none
    loss_mask: Tensor | None = None  # true where the target counts in the loss; None is every real token
    positions: Tensor | None = None  # for the rotation; None counts from the start of the sequence
    documents: Tensor | None = None  # a token attends to those with its own number; None is one document

    @property
    def counted(self) -> Tensor | None:
        """The tokens in the loss, or None for all."""
        return self.mask if self.loss_mask is None else self.loss_mask

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch._make(None if field is None else change(field) for field in self)

    def split(self, size: int) -> list["Batch"]:
        return [self.map(itemgetter(slice(start, start + size))) for start in range(0, len(self.inputs), size)]

    def to(self, device: torch.device) -> "Batch":
        """Through pinned memory to a GPU, since a copy from pageable memory may wait for it."""
        pin = device.type == "cuda" and self.inputs.is_cpu
        return self.map(lambda field: (field.pin_memory() if pin else field).to(device, non_blocking=True))


@dataclass(frozen=True)
class TokenStream:
    """This rank's share of each global batch after step `done`. Its whole state is that one number."""

    corpus: Corpus
    config: Config
    rank: int = 0
    done: int = 0

    def __len__(self) -> int:
        return self.config.trainer.max_steps - self.done

    def __iter__(self) -> Iterator[Batch]:
        return map(self.batch, range(self.done + 1, self.config.trainer.max_steps + 1))

    def batch(self, step: int) -> Batch:
        """Each epoch visits every whole sequence of the text once, in an order of its own."""
        data, tokens = self.config.data, self.corpus.train
        per_epoch = (len(tokens) - 1) // data.seq_len
        share = data.global_batch // self.config.trainer.world_size
        first = (step - 1) * data.global_batch + self.rank * share
        places = (divmod(position, per_epoch) for position in range(first, first + share))
        sequences = [shuffled(index, per_epoch, f"{self.config.seed}/{epoch}") for epoch, index in places]
        return _read(tokens, sequences, share, data.seq_len)._replace(mask=None)

    def validation(self) -> Iterator[Batch]:
        """Micro-batches that hold each validation token once over all ranks, padded so that ranks run equally many."""
        data, tokens, size = self.config.data, self.corpus.validation, self.config.micro_batch
        available = math.ceil((len(tokens) - 1) / data.seq_len)
        count = (
            available if data.max_val_tokens is None else min(available, max(1, data.max_val_tokens // data.seq_len))
        )
        for start in range(0, count, size * self.config.trainer.world_size):
            first = start + self.rank * size
            sequences = [index * available // count for index in range(first, min(first + size, count))]
            yield _read(tokens, sequences, size, data.seq_len)


def _read(tokens: Tokens, sequences: Sequence[int], rows: int, length: int) -> Batch:
    windows = np.zeros((rows, length + 1), dtype=np.int64)
    mask = np.zeros((rows, length), dtype=bool)
    for row, sequence in enumerate(sequences):
        window = np.asarray(tokens[sequence * length : (sequence + 1) * length + 1])
        windows[row, : len(window)] = window
        mask[row, : len(window) - 1] = True
    return Batch(
        torch.from_numpy(windows[:, :-1].copy()), torch.from_numpy(windows[:, 1:].copy()), torch.from_numpy(mask)
    )
