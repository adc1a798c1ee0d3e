"""Files of ready tokens, read where they lie: Megatron's, nanoGPT's, llm.c's, datatrove's and OLMo's."""

import bisect
import itertools
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from moe.config.data import SourceConfig
from moe.data.progress import progress_bar
from moe.data.reading.files import COMPRESSED, sibling
from moe.data.tokenizer import Tokenizer
from moe.errors import UserError, require

_BLOCK = 1 << 20  # tokens
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences, documents
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
# llm.c and modded-nanogpt begin with 256 int32s: a magic number, a version and the number of tokens.
_LLMC_DTYPES = {20240520: "<u2", 20240801: "<u4"}
_LLMC_HEADER = 1024


@dataclass(frozen=True)
class TokenFile:
    path: Path
    dtype: np.dtype
    offset: int  # bytes
    count: int

    def read(self, start: int, stop: int) -> np.ndarray:
        count = min(stop, self.count) - start
        return np.fromfile(self.path, self.dtype, count, offset=self.offset + start * self.dtype.itemsize)

    def mapped(self) -> np.ndarray:
        return np.memmap(self.path, self.dtype, "r", self.offset, self.count) if self.count else np.empty(0, self.dtype)


@dataclass(frozen=True)
class Shards:
    """A stretch of several files that slices like one array. None stays open, for there may be thousands."""

    files: Sequence[TokenFile] = field(repr=False)
    starts: Sequence[int] = field(repr=False)
    span: range

    def __len__(self) -> int:
        return len(self.span)

    def __getitem__(self, part: slice) -> "Shards":
        return replace(self, span=self.span[part])

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        tokens, done = np.empty(len(self), dtype or np.int64), 0
        while done < len(self):
            index = bisect.bisect_right(self.starts, self.span.start + done) - 1
            part = self.files[index].read(
                self.span.start + done - self.starts[index], self.span.stop - self.starts[index]
            )
            require(len(part), f"{self.files[index].path} has been cut short since the run began. Restore it.")
            tokens[done : done + len(part)] = part
            done += len(part)
        return tokens


Tokens = np.ndarray | Shards


def join(files: Sequence[TokenFile], mapped: bool) -> Tokens:
    """A lone file may be `mapped`, which is faster but keeps it open."""
    if mapped and len(files) == 1:
        return files[0].mapped()
    starts = [0, *itertools.accumulate(file.count for file in files)]
    return Shards(files, starts, range(starts[-1]))


def open_token_file(path: Path, config: SourceConfig, vocab_size: int) -> TokenFile:
    require(path.suffix.lower() not in COMPRESSED, f"{path} is compressed. Unpack it: token files are read in place.")
    if index := sibling(path, ".idx"):
        file, source = _open_megatron(path, index), index.name
    elif path.suffix.lower() == ".ds" and (index := sibling(path, f"{path.suffix}.index")):
        file, source = _open_datatrove(path, index), index.name
    elif np.fromfile(path, np.uint8, np.lib.format.MAGIC_LEN).tobytes().startswith(np.lib.format.MAGIC_PREFIX):
        file, source = _open_numpy(path), "its header"
    elif len(header := np.fromfile(path, "<i4", 3)) == 3 and header[0] in _LLMC_DTYPES:
        file, source = TokenFile(path, np.dtype(_LLMC_DTYPES[header[0]]), _LLMC_HEADER, int(header[2])), "its header"
    else:
        dtype = np.dtype(config.token_dtype).newbyteorder("<")
        file = TokenFile(path, dtype, 0, path.stat().st_size // dtype.itemsize)
        source = f"{config.key}.token_dtype={config.token_dtype}"
        _check_headerless(file, config, vocab_size)
    size, expected = path.stat().st_size, file.offset + file.count * file.dtype.itemsize
    require(size == expected, f"{path} has {size:,} bytes, and {source} calls for {expected:,}. Copy it again.")
    return file


def checked_tokens(
    files: Sequence[TokenFile], source: SourceConfig, tokenizer: Tokenizer, called: str
) -> Iterator[np.ndarray]:
    """Every token, as tokenizing the text would have given it."""
    with progress_bar("Checking tokens", sum(file.count * file.dtype.itemsize for file in files)) as bar:
        for file in files:
            for start in range(0, file.count, _BLOCK):
                ids = file.read(start, start + _BLOCK)
                if ids.min() < 0 or int(ids.max()) >= tokenizer.vocab_size:
                    place = int(np.argmax(ids.astype(np.uint64) >= tokenizer.vocab_size))
                    raise UserError(
                        f"{file.path}, token {start + place} (from 0): id {ids[place]} is beyond the vocabulary of "
                        f"{tokenizer.vocab_size} that data.tokenizer={called} has. Set data.tokenizer to the "
                        "one that made the file; nanoGPT's is openai-community/gpt2. If it has no header or index, "
                        f"check {source.key}.token_dtype={source.token_dtype} too."
                    )
                bar.update(ids.nbytes)
                yield ids.astype(tokenizer.dtype)


def _open_megatron(path: Path, index: Path) -> TokenFile:
    """Its sequences lie end to end, so the index is needed only for their type and for where the last one ends."""
    with index.open("rb") as file:
        header = file.read(_MEGATRON_HEADER.size).ljust(_MEGATRON_HEADER.size, b"\xff")
    magic, version, code, sequences, _ = _MEGATRON_HEADER.unpack(header)
    remedy = "Make the pair again with Megatron's tools/preprocess_data.py."
    require((magic, version) == (b"MMIDIDX\0\0", 1), f"{index} is not a Megatron index of version 1. {remedy}")
    require(code in _MEGATRON_DTYPES, f"{index} has dtype code {code}, which is no integer type. {remedy}")
    lengths, pointers, end = (_MEGATRON_HEADER.size + each * sequences for each in (0, 4, 12))
    require(index.stat().st_size >= end, f"{index} is cut short: it lists {sequences:,} sequences. {remedy}")
    dtype = np.dtype(_MEGATRON_DTYPES[code])
    if not sequences:
        return TokenFile(path, dtype, 0, 0)
    (length,) = np.fromfile(index, "<i4", 1, offset=lengths + 4 * (sequences - 1))
    (pointer,) = np.fromfile(index, "<i8", 1, offset=pointers + 8 * (sequences - 1))
    return TokenFile(path, dtype, 0, int(pointer) // dtype.itemsize + int(length))


def _open_datatrove(path: Path, index: Path) -> TokenFile:
    """Its index lists where each document ends, so the last entry is the number of tokens."""
    last = np.fromfile(index, "<u8", 1, offset=max(0, index.stat().st_size - 8))
    count = int(last.sum())
    return TokenFile(path, np.dtype("<u4" if path.stat().st_size == 4 * count else "<u2"), 0, count)


def _open_numpy(path: Path) -> TokenFile:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise UserError(f"Cannot read {path} as a NumPy array: {error}. Save it again as integers.") from error
    require(
        array.dtype.kind in "iu" and array.flags.c_contiguous,
        f"{path} holds {array.dtype} of shape {list(array.shape)}. Save the ids as integers, row by row.",
    )
    return TokenFile(path, array.dtype, array.offset, array.size)


def _check_headerless(file: TokenFile, config: SourceConfig, vocab_size: int) -> None:
    """Wide ids read as narrow ones are all within the vocabulary, so nothing else would notice."""
    for name in ("int64", "uint32", "uint16"):
        wide = np.dtype(name).newbyteorder("<")
        if wide.itemsize > file.dtype.itemsize and len(ids := np.fromfile(file.path, wide, 1 << 16)) >= 8:
            require(
                not (ids.min() >= 0 and 0 < int(ids.max()) < vocab_size),
                f"{file.path} looks like {8 * wide.itemsize}-bit ids: as {config.token_dtype}, every second one is 0 "
                f"or near it. Set {config.key}.token_dtype={name}, or put its Megatron .idx beside it.",
            )
