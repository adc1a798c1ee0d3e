"""From files to a stream of ids: on all cores, in the same memory however long a file or a document is."""

import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np

from moe.config.data import SourceConfig
from moe.data.reading.documents import Document, read_documents, read_files
from moe.data.tokenizer import Tokenizer

T = TypeVar("T")

# In characters. A change to these four may change ids, and so needs a new `cache.VERSION`.
_PIECE = 1 << 14
_LONGEST_PIECE = 1 << 20
_SEARCH = 1024
_CONTEXT = 64

_BATCH = min(os.cpu_count() or 1, 32) << 18
_WORD_END = re.compile(r"(?<=\w)\W")


class Piece(NamedTuple):
    text: str
    repeated: int  # so many of its first ids are context, which the piece before has given
    opens: bool  # it is the first of its document


def encode_files(
    files: Sequence[Path], tokenizer: Tokenizer, source: SourceConfig, prefix: Sequence[int]
) -> Iterator[np.ndarray]:
    """The documents' ids, each after `prefix`, with the end-of-text token between each two."""
    opening = np.array([tokenizer.end_of_text, *prefix], tokenizer.dtype)

    def read(path: Path, file: BinaryIO) -> Iterator[Piece]:
        for document in read_documents(path, file, source.text_field, source.key):
            yield from _cut(document, tokenizer)

    def encode(batch: list[Piece], first: bool) -> np.ndarray:
        parts = []
        for piece, ids in zip(batch, tokenizer.encode_batch([piece.text for piece in batch]), strict=True):
            parts += [opening, ids] if piece.opens else [ids[piece.repeated :]]
        return np.concatenate(parts)[first:]

    return encode_in_batches(read_files(files, read), encode)


def encode_in_batches(items: Iterator[T], encode: Callable[[list[T], bool], np.ndarray]) -> Iterator[np.ndarray]:
    """`encode` of each batch of items that have a `text`, in order. It is told whether the batch is the first."""
    # The library releases the interpreter's lock, so the next batch is read while one is tokenized. The second thread
    # keeps the cores busy while the first collects its ids.
    with ThreadPoolExecutor(2) as pool:
        pending: list[Future[np.ndarray]] = []
        for number, batch in enumerate(_batches(items)):
            pending.append(pool.submit(encode, batch, number == 0))
            if len(pending) > 2:
                yield pending.pop(0).result()
        yield from (each.result() for each in pending)


def _batches(items: Iterator[Any]) -> Iterator[list[Any]]:
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += len(item.text) + 64  # a short piece costs more than its text
        if size >= _BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _cut(document: Document, tokenizer: Tokenizer) -> Iterator[Piece]:
    """Pieces whose ids join up to the whole document's. Where they end depends on the text, and not on its blocks.

    Each starts with the end of the one before, since many tokenizers treat the start of a text specially.
    """
    text, repeated, opens, start = "", 0, True, _PIECE
    for block in document:
        for offset in range(0, len(block), _PIECE):
            text += block[offset : offset + _PIECE]
            while len(text) >= start + _SEARCH + _CONTEXT:
                cut = _find_cut(text, start, tokenizer)
                if cut is None and start < _LONGEST_PIECE:
                    start += _PIECE
                    continue
                end, context = cut or (start, 0)
                yield Piece(text[:end], repeated, opens)
                text, repeated, opens, start = text[end - _CONTEXT if cut else end :], context, False, _PIECE
    yield Piece(text, repeated, opens)


def _find_cut(text: str, start: int, tokenizer: Tokenizer) -> tuple[int, int] | None:
    """The end of a word whose ids do not depend on what follows, and how many ids the context before it has."""
    for match in itertools.islice(_WORD_END.finditer(text, start, start + _SEARCH), 16):
        end = match.start()
        before = tokenizer.encode(text[end - _CONTEXT : end])
        if tokenizer.encode(text[end - _CONTEXT : end + _CONTEXT])[: len(before)] == before:
            return end, len(before)
    return None
