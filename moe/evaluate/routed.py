"""Each token's experts, and writing them to Parquet."""

import contextlib
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow
import pyarrow.parquet
import torch
from torch import Tensor

from moe.atomic import replacing
from moe.data.corpus import Corpus
from moe.data.stream import Batch
from moe.model.decoder import DecoderOutput

_ROW_GROUP = 1 << 16  # tokens
_SCHEMA = pyarrow.schema(
    {
        "source": pyarrow.string(),
        "sequence": pyarrow.int64(),
        "position": pyarrow.int32(),
        "token": pyarrow.int32(),
        "piece": pyarrow.string(),  # not "text", or a folder that holds this file would read it as a corpus
        "loss": pyarrow.float32(),
        "experts": pyarrow.list_(pyarrow.list_(pyarrow.int32())),
        "weights": pyarrow.list_(pyarrow.list_(pyarrow.float32())),
    }
)


class Routed(NamedTuple):
    """The T real tokens of one sequence."""

    source: int
    tokens: np.ndarray  # [T]
    losses: np.ndarray  # [T]: of the token that follows; NaN where that does not count
    experts: np.ndarray  # [T, L, K], the one with the largest weight first
    weights: np.ndarray  # [T, L, K]


def routed_rows(batch: Batch, output: DecoderOutput, losses: Tensor) -> list[Routed]:
    """`batch` is on the host."""
    assert batch.mask is not None and batch.counted is not None and batch.sources is not None
    weights, order = torch.stack([each.weights for each in output.routings], 1).sort(descending=True, stable=True)
    experts = torch.stack([each.expert_ids for each in output.routings], 1).gather(-1, order).int()
    by_slot = (each.unflatten(0, batch.inputs.shape).cpu() for each in (experts, weights.float()))
    fields = batch.inputs, losses.cpu().masked_fill(~batch.counted, torch.nan), *by_slot
    return [
        Routed(source, *(field[row][real].numpy() for field in fields))
        for row, (source, real) in enumerate(zip(batch.sources.tolist(), batch.mask, strict=True))
        if real.any()
    ]


@contextlib.contextmanager
def parquet_written(path: Path, corpus: Corpus, layers: Sequence[int]) -> Iterator[Callable[[list[Routed]], None]]:
    """Gives a function that adds sequences. The file appears once it is whole."""
    schema = _SCHEMA.with_metadata({"format_version": "1", "layers": json.dumps(list(layers))})
    pending: list[Any] = []
    written = Counter[int]()  # sequences, by source

    def flush() -> None:
        writer.write_table(pyarrow.Table.from_batches(pending, schema))
        pending.clear()

    def add(rows: list[Routed]) -> None:
        for row in rows:
            size = len(row.tokens)
            place = [corpus.sources[row.source].name] * size, np.full(size, written[row.source]), np.arange(size)
            texts, losses = corpus.tokenizer.pieces(row.tokens.tolist()), pyarrow.array(row.losses, from_pandas=True)
            columns = [*place, row.tokens, texts, losses, _nested(row.experts), _nested(row.weights)]
            pending.append(pyarrow.record_batch(columns, schema=schema))
            written[row.source] += 1
        if sum(map(len, pending)) >= _ROW_GROUP:
            flush()

    with replacing(path) as partial, pyarrow.parquet.ParquetWriter(partial, schema) as writer:
        yield add
        flush()


def _nested(array: np.ndarray) -> Any:
    """[T, L, K] as a list of lists for each token."""
    values = pyarrow.array(array.ravel())
    for size in reversed(array.shape[1:]):
        values = pyarrow.ListArray.from_arrays(np.arange(0, len(values) + 1, size, dtype=np.int32), values)
    return values
