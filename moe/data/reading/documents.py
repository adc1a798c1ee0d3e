"""The documents or the records of files, whatever their format."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from moe.data.progress import progress_bar
from moe.data.reading.files import format_of, is_table
from moe.data.reading.records import Fields, Unusable, checked_text, read_json, read_parquet
from moe.data.reading.text import read_text
from moe.errors import require

T = TypeVar("T")
Document = Iterable[str]  # its text in blocks, to be read before the next document is asked for

CHAT_FIELDS = ("messages", "conversations", "completion")  # a record with one of these is a conversation
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')


def read_files(files: Sequence[Path], read: Callable[[Path, BinaryIO], Iterator[T]]) -> Iterator[T]:
    """What `read` gives for each file in turn, with a progress bar."""
    with progress_bar("Tokenizing", sum(path.stat().st_size for path in files)) as bar:
        for path in files:
            with path.open("rb", buffering=0) as file:
                shown = 0
                for number, item in enumerate(read(path, file)):
                    if number % 64 == 0:
                        bar.update(file.tell() - shown)
                        shown = file.tell()
                    yield item
                bar.update(path.stat().st_size - shown)


def read_documents(path: Path, file: BinaryIO, field: str, key: str) -> Iterator[Document]:
    """A text file is one document, and so is each record of the other formats. Empty ones are left out."""

    def text_of(record: dict[str, Any]) -> Document:
        if not isinstance(record.get(field), str | bytes) and any(record.get(name) for name in CHAT_FIELDS):
            raise Unusable(f"a conversation, and no text in {field!r}. To train on chats, set {key}.format=chat.")
        if field not in record:
            names = str(list(record))[:200]
            raise Unusable(f"no field {field!r}. Set {key}.text_field to one that every record has; here: {names}.")
        remedy = f"Remove that record, or set {key}.text_field to another field."
        text = checked_text(record[field], field, remedy)
        return [text] if text else []

    fields = Fields([field], f'{{"{field}": "..."}}', text_of)
    return filter(None, read_records(path, file, fields, lambda blocks: blocks))


def read_records(path: Path, file: BinaryIO, fields: Fields[T], of_text: Callable[[Iterator[str]], T]) -> Iterator[T]:
    """`fields.parse` of each record, or `of_text` of a file that is plain text."""
    require(
        not is_table(path),
        f"{path} is a table. Convert it to JSON Lines or Parquet, or rename it to .txt to train on it as it stands.",
    )
    head = file.read(64)
    file.seek(0)
    require(
        not head.startswith(b"version https://git-lfs"),
        f"{path} is a Git LFS pointer in place of the data. Run `git lfs pull`.",
    )
    if format_of(path) == "parquet" or head.startswith(b"PAR1\x15"):
        yield from read_parquet(path, file, fields)
        return
    rest = read_text(path, file)
    if first := next(rest, ""):
        blocks = itertools.chain([first], rest)
        if format_of(path) == "json" or (format_of(path) is None and _JSON_START.match(first)):
            yield from read_json(path, blocks, fields)
        else:
            yield of_text(blocks)
