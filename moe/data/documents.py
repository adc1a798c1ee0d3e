"""A file's documents, whatever its format."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from moe.data.files import format_of
from moe.data.records import read_json, read_parquet
from moe.data.text import read_text
from moe.errors import require

Document = Iterable[str]  # its text in blocks, to be read before the next document is asked for

_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')


def read_documents(path: Path, file: BinaryIO, field: str) -> Iterator[Document]:
    """A text file is one document, and so is each record of the other formats. Empty ones are left out."""
    require(
        not {".csv", ".tsv"} & set(map(str.lower, path.suffixes)) or format_of(path),
        f"{path} is a table. Convert it to JSON Lines or Parquet, or rename it to .txt to train on it as it stands.",
    )
    head = file.read(64)
    file.seek(0)
    require(
        not head.startswith(b"version https://git-lfs"),
        f"{path} is a Git LFS pointer in place of the data. Run `git lfs pull`.",
    )
    if format_of(path) == "parquet" or head.startswith(b"PAR1\x15"):
        yield from ([text] for text in read_parquet(path, file, field) if text)
        return
    rest = read_text(path, file)
    if first := next(rest, ""):
        blocks = itertools.chain([first], rest)
        if format_of(path) == "json" or (format_of(path) is None and _JSON_START.match(first)):
            yield from ([text] for text in read_json(path, blocks, field) if text)
        else:
            yield blocks
