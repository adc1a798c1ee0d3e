"""From files of conversations to one stream of cells. A cell is a token's id, with flags in its highest bits."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NoReturn

import numpy as np

from moe.data.chat.conversations import COLUMNS, EXAMPLE, read_conversation
from moe.data.chat.template import ChatTemplate, Rendered
from moe.data.encoding import encode_in_batches
from moe.data.reading.documents import read_files, read_records
from moe.data.reading.records import Fields
from moe.data.tokenizer import Tokenizer
from moe.errors import UserError

VERSION = 1  # of the cells, of their packing, and of the rules that make them
CELL = np.dtype("<u4")
LEARNED = CELL.type(1 << 31)  # predicting this token counts in the loss
OPENS = CELL.type(1 << 30)  # it is the first of its conversation
PADDING = CELL.type(1 << 29)
ID = CELL.type(PADDING - 1)


def encode_chats(files: Sequence[Path], tokenizer: Tokenizer, template: ChatTemplate) -> Iterator[np.ndarray]:
    fields = Fields(COLUMNS, EXAMPLE, lambda record: template.render(read_conversation(record)))

    def read(path: Path, file: BinaryIO) -> Iterator[Rendered]:
        return read_records(path, file, fields, functools.partial(_refuse_text, path))

    return encode_in_batches(read_files(files, read), lambda batch, _: _encode(batch, tokenizer))


def _refuse_text(path: Path, _: object) -> NoReturn:
    raise UserError(f"{path} is plain text, and the format chat needs JSON or Parquet records such as {EXAMPLE}.")


def _encode(batch: list[Rendered], tokenizer: Tokenizer) -> np.ndarray:
    """A token counts if any of its characters does."""
    parts = []
    for chat, (ids, offsets) in zip(batch, tokenizer.encode_with_offsets([each.text for each in batch]), strict=True):
        cells = ids.astype(CELL)
        for start, end in chat.spans:
            cells[offsets[:, 1].searchsorted(start, "right") : offsets[:, 0].searchsorted(end)] |= LEARNED
        cells[:1] = cells[:1] & ID | OPENS
        parts.append(cells)
    return np.concatenate(parts)
