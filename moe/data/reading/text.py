"""A file's text, block by block: the same whatever its compression, byte-order mark and line endings."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from moe.errors import UserError

_BLOCK = 1 << 18
_PZSTD = b"\x50\x2a\x4d\x18"  # the skippable frame that pzstd starts with, which xopen does not know
# Beginnings that need no xopen, which takes the three letters "BZh" alone for bzip2.
_PLAIN = re.compile(rb"(?!BZh\d(1AY&SY|\x17rE8P))(BZh|[\t-\r -~]{4}|[\t-\r -~]*\Z)")
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # the latter stand for the bytes that are not UTF-8
# For the message alone: what a file is that has turned out not to be text, by where it has which bytes.
_KINDS = {(0, b"PK\x03\x04"): "zip file", (257, b"ustar"): "tar archive", (0, b"PAR1\x15"): "compressed Parquet file"}


def read_text(path: Path, file: BinaryIO) -> Iterator[str]:
    """No block is empty. `file` has no buffer, and so shows how far this has read."""
    line = 1
    try:
        # By descriptor, so that xopen goes by the content: browsers unpack a download and leave its name.
        with open(file.fileno(), "rb", closefd=False) as packed:
            start = packed.peek()
            unpacked: Any = packed
            if not _PLAIN.match(start):
                from xopen import xopen

                unpacked = xopen(packed, "rb", threads=0, format="zst" if start.startswith(_PZSTD) else None)
            head = unpacked.peek(512)
            encoding = json.detect_encoding(head)
            if encoding.endswith(("-le", "-be")):  # a guess from zeros, which a file of token ids has too
                encoding = "utf-8"
            text = io.TextIOWrapper(unpacked, encoding, "surrogateescape")
            for number, block in enumerate(iter(lambda: text.read(_BLOCK), "")):
                if bad := _NOT_TEXT.search(block):
                    raise _not_text(path, head, line + block.count("\n", 0, bad.start()), bad[0])
                line += block.count("\n")
                if block := block if number else block.lstrip("\ufeff"):
                    yield block
    except (UserError, ImportError):
        raise
    except UnicodeError as error:
        raise UserError(f"{path}, line {line} or later: {error}. Save it as UTF-8.") from error
    except Exception as error:  # each compression library has its own, and they share no class
        raise UserError(f"{path} is damaged or cut short from line {line} on: {error}. Copy it again.") from error


def _not_text(path: Path, head: bytes, line: int, character: str) -> UserError:
    if kind := next((name for (at, mark), name in _KINDS.items() if head.startswith(mark, at)), None):
        return UserError(f"{path} is a {kind}. Unpack it, and name what it holds.")
    if character == "\0":
        return UserError(
            f"{path}, line {line}: a NUL character, as in binary files or unmarked UTF-16. Save it as UTF-8; "
            "or if it holds token ids, end its name with .bin."
        )
    return UserError(f"{path}, line {line}: the byte 0x{ord(character) & 0xFF:X} is not UTF-8. Save it as UTF-8.")
