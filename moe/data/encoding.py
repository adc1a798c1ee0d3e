"""From files to a stream of ids: on all cores, in the same memory however long a file or a document is."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moe.data.documents import Document, read_documents
from moe.data.progress import progress_bar
from moe.data.tokenizer import Tokenizer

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


def encode_files(files: Sequence[Path], tokenizer: Tokenizer, field: str) -> Iterator[np.ndarray]:
    """The documents' ids, with the end-of-text token between each two."""
    # The library releases the interpreter's lock, so the next batch is read while one is tokenized. The second thread
    # keeps the cores busy while the first collects its ids.
    with ThreadPoolExecutor(2) as pool:
        pending: list[Future[np.ndarray]] = []
        for number, batch in enumerate(_batches(_pieces(files, tokenizer, field))):
            pending.append(pool.submit(_encode, batch, tokenizer, number == 0))
            if len(pending) > 2:
                yield pending.pop(0).result()
        yield from (each.result() for each in pending)


def _encode(batch: list[Piece], tokenizer: Tokenizer, first: bool) -> np.ndarray:
    end, parts = np.array([tokenizer.end_of_text], tokenizer.dtype), []
    for piece, ids in zip(batch, tokenizer.encode_batch([piece.text for piece in batch]), strict=True):
        parts += [end, ids] if piece.opens else [ids[piece.repeated :]]
    return np.concatenate(parts[first:])


def _batches(pieces: Iterator[Piece]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text) + 64  # a short piece costs more than its text
        if size >= _BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _pieces(files: Sequence[Path], tokenizer: Tokenizer, field: str) -> Iterator[Piece]:
    with progress_bar("Tokenizing", sum(path.stat().st_size for path in files)) as bar:
        for path in files:
            with path.open("rb") as file:
                shown = 0
                pieces = (each for text in read_documents(path, file, field) for each in _cut(text, tokenizer))
                for number, piece in enumerate(pieces):
                    if number % 64 == 0:
                        bar.update(file.tell() - shown)
                        shown = file.tell()
                    yield piece
                bar.update(path.stat().st_size - shown)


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
