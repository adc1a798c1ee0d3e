"""A file's text, block by block: the same whatever its compression, byte-order mark and line endings."""

import codecs
import gzip
import io
import itertools
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from moe.errors import UserError

_BLOCK = 1 << 18
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_GZIP = b"\x1f\x8b"
_ZSTD = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # a frame, and the skippable one that pzstd starts with
_UNREAD = {b"PK\x03\x04": "zip", b"\xfd7zXZ\x00": "xz", b"BZh91AY&SY": "bzip2", b"PAR1\x15": "compressed Parquet"}
_REMEDY = "Save it as UTF-8."


def read_text(path: Path, file: BinaryIO) -> Iterator[str]:
    """No block is empty."""
    blocks = _decompress(path, file)
    head = b""
    while len(head) < 16 and (block := next(blocks, b"")):
        head += block
    if kind := next((name for mark, name in _UNREAD.items() if head.startswith(mark)), None):
        raise UserError(f"{path} is a {kind} file. Unpack it: only text and JSON are read packed, by gzip or zstd.")
    encoding = next((name for mark, name in _MARKS if head.startswith(mark)), "utf-8")
    decoder = codecs.getincrementaldecoder(encoding)()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line, consumed, started = 1, 0, False
    for block in itertools.chain([head], blocks, [b""]):
        consumed += len(block)
        failure = None
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            text, failure = error.object[: error.start].decode(encoding), consumed - len(error.object) + error.start
        text = newlines.decode(text, final=not block or failure is not None)
        if (position := text.find("\0")) >= 0:
            line += text.count("\n", 0, position)
            raise UserError(f"{path}, line {line}: a NUL character, as in binary files or unmarked UTF-16. {_REMEDY}")
        line += text.count("\n")
        if failure is not None:
            raise UserError(f"{path}, line {line}: byte {failure} is not {encoding.upper()}. {_REMEDY}")
        if text := text if started else text.lstrip("\ufeff"):
            started = True
            yield text


def _decompress(path: Path, file: BinaryIO) -> Iterator[bytes]:
    """By the content and not the name, for browsers unpack a download and leave its name."""
    magic = file.read(4)
    file.seek(0)
    source = gzip.GzipFile(fileobj=file) if magic.startswith(_GZIP) else file
    done = 0
    try:
        for block in _unzstd(file) if magic in _ZSTD else _blocks(source, _BLOCK):
            done += len(block)
            yield block
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{path} is damaged or cut short after {done:,} bytes: {error}. Copy it again.") from error


def _blocks(file: BinaryIO | gzip.GzipFile, size: int) -> Iterator[bytes]:
    return iter(lambda: file.read(size), b"")


def _unzstd(file: BinaryIO) -> Iterator[bytes]:
    """Frame by frame, because the library's own reader takes a file that is cut short for a whole one."""
    import zstandard

    decompressor, frame = zstandard.ZstdDecompressor(max_window_size=1 << 31), None  # as `zstd --long=31` needs
    for packed in _blocks(file, 2048):  # zstd expands 32,768 times at most
        while packed:
            frame = frame or decompressor.decompressobj()
            try:
                block = frame.decompress(packed)
            except zstandard.ZstdError as error:
                raise EOFError(error) from error
            yield from _blocks(io.BytesIO(block), _BLOCK)
            packed, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
    if frame is not None:
        raise EOFError("its last frame does not end")
