"""What the model is given."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from moe.data.sequences import Row


class Batch(NamedTuple):
    """Each field but the last is [B, S]. A stream gives all its batches the same fields, as a CUDA graph needs."""

    inputs: Tensor
    targets: Tensor
    mask: Tensor | None = None  # false at padding, which ends its sequence and is not routed; None has none
    loss_mask: Tensor | None = None  # true where the target counts in the loss; None is every real token
    positions: Tensor | None = None  # for the rotation; None counts from the start of the sequence
    documents: Tensor | None = None  # in rising order; a token attends to those with its number. None is one document
    sources: Tensor | None = None  # [B]: the number of each sequence's source; None in training

    @property
    def counted(self) -> Tensor | None:
        """The tokens in the loss, or None for all."""
        return self.mask if self.loss_mask is None else self.loss_mask

    @property
    def arguments(self) -> dict[str, Any]:
        """With which the decoder gives its losses."""
        places = {"positions": self.positions, "documents": self.documents}
        return {"tokens": self.inputs, "mask": self.mask, **places, "targets": self.targets, "counted": self.counted}

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch._make(None if field is None else change(field) for field in self)

    def split(self, size: int) -> list["Batch"]:
        return [self.map(itemgetter(slice(start, start + size))) for start in range(0, len(self.inputs), size)]

    def part(self, index: int, count: int) -> "Batch":
        """One of `count` equal parts of every sequence. `documents` stays whole, since attention spans the parts."""
        if count == 1:
            return self
        places = torch.arange(self.inputs.shape[1]).expand_as(self.inputs) if self.positions is None else self.positions
        by_token = self._replace(positions=places, documents=None, sources=None)
        own = by_token.map(lambda field: field.chunk(count, 1)[index].contiguous())
        return own._replace(documents=self.documents, sources=self.sources)

    def to(self, device: torch.device) -> "Batch":
        """Through pinned memory to a GPU, since a copy from pageable memory may wait for it."""
        pin = device.type == "cuda" and self.inputs.is_cpu
        return self.map(lambda field: (field.pin_memory() if pin else field).to(device, non_blocking=True))


def collate(rows: Sequence[Row], size: int, length: int, *, padded: bool, packed: bool) -> Batch:
    """`size` sequences, of which those beyond `rows` are padding. The two flags decide which fields it has."""
    inputs, targets = np.zeros((size, length), np.int64), np.zeros((size, length), np.int64)
    mask, ends, counted = np.zeros((3, size, length), bool)
    for at, row in enumerate(rows):
        real = at, slice(len(row.inputs))
        inputs[real], targets[real], mask[real] = row.inputs, row.targets, True
        if packed:
            ends[real], counted[real] = (False, True) if row.ends is None else (row.ends, row.counted)
    fields = [inputs, targets, mask if padded else None]
    if packed:
        opens, places = np.pad(ends[:, :-1], ((0, 0), (1, 0))), np.arange(length)
        fields += [counted, places - np.maximum.accumulate(opens * places, axis=1), opens.cumsum(1)]
    fields += [None] * (len(Batch._fields) - len(fields))
    return Batch._make(None if field is None else torch.from_numpy(field) for field in fields)
