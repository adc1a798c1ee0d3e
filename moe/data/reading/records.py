"""The records of a JSON or Parquet file, one at a time. A mistake is named with its place."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Generic, TypeVar

from moe.errors import UserError

T = TypeVar("T")

MAX_RECORD = 1 << 26  # characters; about twenty times War and Peace
FIX = "Repair or remove that record."
_BLANK = re.compile(r"[\s\ufeff\x1a]*")  # files joined by `cat` or `copy` have byte-order marks and Ctrl-Z inside
_DECODER = json.JSONDecoder()


class Unusable(Exception):
    """What is wrong with a record. Its reader adds the place."""


@dataclass(frozen=True)
class Fields(Generic[T]):
    """What is wanted of each record."""

    names: Sequence[str]  # a table's other columns are not read, unless it has none of these
    example: str
    parse: Callable[[dict[str, Any]], T]


def read_json(path: Path, blocks: Iterator[str], fields: Fields[T]) -> Iterator[T]:
    """Objects one after another, on a line each or indented, or an array of them. Holds one at a time."""
    source = _JsonSource(blocks)
    try:
        while source.peek():
            if not source.take("["):
                yield source.record(fields)
                continue
            while not source.take("]"):
                yield source.record(fields)
                if not source.take(",") and source.peek() != "]":
                    raise Unusable(f"expected , or ] in the array, and found {source.glimpse()}. {FIX}")
    except Unusable as error:
        raise UserError(f"{path}, {source.place()}: {error}") from error


def read_parquet(path: Path, file: BinaryIO, fields: Fields[T]) -> Iterator[T]:
    import pyarrow
    import pyarrow.parquet

    row = 1
    try:
        # The buffer makes it read page by page; a row group may be the whole file.
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 18, pre_buffer=False)
        wanted = [name for name in table.schema_arrow.names if name in fields.names]
        for batch in table.iter_batches(64, columns=wanted or None, use_threads=False):
            for cells in zip(*batch.columns, strict=True):
                yield fields.parse({name: cell.as_py() for name, cell in zip(batch.schema.names, cells, strict=True)})
                row += 1
    except Unusable as error:
        raise UserError(f"{path}, row {row}: {error}") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path}, row {row}: byte {error.start} of a text is not UTF-8. {FIX}") from error
    except (pyarrow.ArrowException, OSError) as error:
        reason = str(error).strip().rstrip(".")
        raise UserError(f"{path}, row {row}: cannot read it as Parquet: {reason}. Copy it again, unpacked.") from error


def checked_text(value: Any, field: str, remedy: str = FIX) -> str:
    try:
        text = value.decode() if isinstance(value, bytes) else value
        if not isinstance(text, str):
            found = "null" if text is None else f"of type {type(text).__name__}"
            raise Unusable(f"{field!r} is {found}, not text. {remedy}")
        if len(text) > MAX_RECORD:
            raise _too_long()
        text.encode()
    except UnicodeDecodeError as error:
        raise Unusable(f"byte {error.start} of {field!r} is not UTF-8. {FIX}") from error
    except UnicodeEncodeError as error:
        half = ascii(text[error.start])
        raise Unusable(f"{field!r} has {half}, half of a surrogate pair, which is no character. {FIX}") from error
    return text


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

    def record(self, fields: Fields[T]) -> T:
        if self.peek() != "{":
            raise Unusable(f"expected a record such as {fields.example}, and found {self.glimpse()}. {FIX}")
        record, end = self._decode()
        if end - self._at > MAX_RECORD:
            raise _too_long()
        try:
            parsed = fields.parse(record)
        except RecursionError as error:
            raise Unusable(f"it is nested too deeply. {FIX}") from error
        self._at = end
        return parsed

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
                    raise Unusable(f"broken JSON ({error.msg.removesuffix(' at')} at {place}). {FIX}") from error
            except (RecursionError, ValueError) as error:
                raise Unusable(f"unreadable JSON ({error}). {FIX}") from error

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


def _too_long() -> Unusable:
    return Unusable(f"a record of more than {MAX_RECORD:,} characters. Split it, or save it as a text file.")
