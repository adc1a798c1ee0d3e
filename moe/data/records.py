"""The text of each record of a JSON or Parquet file."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from moe.errors import UserError, require

MAX_RECORD = 1 << 26  # characters; about twenty times War and Peace
_BLANK = re.compile(r"[\s\ufeff\x1a]*")  # files joined by `cat` or `copy` have byte-order marks and Ctrl-Z inside
_DECODER = json.JSONDecoder()
_FIX = "Repair or remove that record."


class _Unusable(Exception):
    """What is wrong with a record. Its reader adds the place."""


def read_json(path: Path, blocks: Iterator[str], field: str) -> Iterator[str]:
    """Objects one after another, on a line each or indented, or an array of them. Holds one at a time."""
    source = _JsonSource(blocks)
    try:
        while source.peek():
            if not source.take("["):
                yield source.text_of_record(field)
                continue
            while not source.take("]"):
                yield source.text_of_record(field)
                if not source.take(",") and source.peek() != "]":
                    raise _Unusable(f"expected , or ] in the array, and found {source.glimpse()}. {_FIX}")
    except _Unusable as error:
        raise UserError(f"{path}, {source.place()}: {error}") from error


def read_parquet(path: Path, file: BinaryIO, field: str) -> Iterator[str]:
    import pyarrow
    import pyarrow.parquet

    row = 1
    try:
        # The buffer makes it read page by page; a row group may be the whole file.
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 18, pre_buffer=False)
        names = table.schema_arrow.names
        require(field in names, f"{path}: {_no_field(field, names)}")
        for batch in table.iter_batches(64, columns=[field], use_threads=False):
            for cell in batch.column(0):
                value = cell.as_py()
                yield _checked(value.decode() if isinstance(value, bytes) else value, field)
                row += 1
    except _Unusable as error:
        raise UserError(f"{path}, row {row}: {error}") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path}, row {row}: byte {error.start} of {field!r} is not UTF-8. {_FIX}") from error
    except (pyarrow.ArrowException, OSError) as error:
        reason = str(error).strip().rstrip(".")
        raise UserError(f"{path}, row {row}: cannot read it as Parquet: {reason}. Copy it again, unpacked.") from error


class _JsonSource:
    """A position in a text of which only the current record and the rest of its block are held."""

    def __init__(self, blocks: Iterator[str]) -> None:
        self._blocks, self._text, self._at = blocks, "", 0
        self._line, self._column = 1, 1  # of the start of `_text`

    def peek(self) -> str:
        """The next character that is not blank, or "" at the end."""
        while True:
            self._at = _BLANK.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_on():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def text_of_record(self, field: str) -> str:
        if self.peek() != "{":
            raise _Unusable(f'expected a record such as {{"{field}": "..."}}, and found {self.glimpse()}. {_FIX}')
        record, end = self._decode()
        if end - self._at > MAX_RECORD:
            raise _too_long()
        if field not in record:
            raise _Unusable(_no_field(field, record))
        text = _checked(record[field], field)
        self._at = end
        return text

    def glimpse(self) -> str:
        return repr(self._text[self._at : self._at + 30].split("\n")[0]) if self.peek() else "the end of the file"

    def place(self, position: int | None = None) -> str:
        return "line {}, column {}".format(*self._locate(self._at if position is None else position))

    def _decode(self) -> tuple[dict[str, Any], int]:
        while True:
            try:
                return _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if cut_off and len(self._text) - self._at > MAX_RECORD:
                    raise _too_long() from None
                place = self.place(error.pos)
                if not (cut_off and self._read_on()):
                    raise _Unusable(f"broken JSON ({error.msg.removesuffix(' at')} at {place}). {_FIX}") from error
            except (RecursionError, ValueError) as error:
                raise _Unusable(f"unreadable JSON ({error}). {_FIX}") from error

    def _read_on(self) -> bool:
        """Doubles what is held, so that a long record is parsed a few times only."""
        self._line, self._column = self._locate(self._at)
        parts = [self._text[self._at :]]
        wanted = min(len(parts[0]), MAX_RECORD - len(parts[0]))
        for block in self._blocks:
            parts.append(block)
            if (wanted := wanted - len(block)) < 0:
                break
        self._text, self._at = "".join(parts), 0
        return len(parts) > 1

    def _locate(self, position: int) -> tuple[int, int]:
        lines = self._text.count("\n", 0, position)
        column = position - self._text.rfind("\n", 0, position) if lines else self._column + position
        return self._line + lines, column


def _checked(value: Any, field: str) -> str:
    if not isinstance(value, str):
        found = "null" if value is None else f"of type {type(value).__name__}"
        raise _Unusable(f"{field!r} is {found}, not text. Remove that record, or set data.text_field to another field.")
    if len(value) > MAX_RECORD:
        raise _too_long()
    try:
        value.encode()
    except UnicodeEncodeError as error:
        half = ascii(value[error.start])
        raise _Unusable(f"{field!r} has {half}, half of a surrogate pair, which is no character. {_FIX}") from error
    return value


def _no_field(field: str, fields: Iterable[str]) -> str:
    return f"no field {field!r}. Set data.text_field to one that every record has; here: {str(list(fields))[:200]}."


def _too_long() -> _Unusable:
    return _Unusable(f"a record of more than {MAX_RECORD:,} characters. Split it, or save it as a text file.")
