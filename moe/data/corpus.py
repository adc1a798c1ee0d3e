"""Reading text into tokens, and splitting them for training and validation."""

import codecs
import hashlib
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from moe.config.data import DataConfig
from moe.config.errors import UserError, require

BYTE_VOCABULARY = 256
END_OF_TEXT = b"\xff"  # UTF-8 never uses this byte
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


@dataclass(frozen=True)
class Corpus:
    train: np.ndarray
    validation: np.ndarray
    vocab_size: int
    fingerprint: str  # of the tokens, so that a file may move but not change


def load_corpus(config: DataConfig) -> Corpus:
    files = _standard_library() if config.path is None else [Path(config.path).expanduser()]
    content = END_OF_TEXT.join(_read_text(file).encode() for file in files)
    tokens = np.frombuffer(content, dtype=np.uint8)
    split = int(len(tokens) * (1 - config.val_fraction))
    require(
        split > config.seq_len and len(tokens) - split >= 2,
        f"data.path={config.path} is too short: data.val_fraction={config.val_fraction} leaves {split} tokens to train "
        f"on and {len(tokens) - split} to validate, and data.seq_len={config.seq_len} needs {config.seq_len + 1} "
        "and 2. Use a longer text, or change those keys.",
    )
    return Corpus(tokens[:split], tokens[split:], BYTE_VOCABULARY, hashlib.sha256(content).hexdigest())


def _standard_library() -> list[Path]:
    """Its top-level modules, but for the generated one that describes the machine."""
    folder = Path(sysconfig.get_path("stdlib"))
    files = sorted(file for file in folder.glob("*.py") if not file.name.startswith("_sysconfigdata"))
    require(files, f"This Python has no source files in {folder} to train on. Set data.path to a text file.")
    return files


def _read_text(path: Path) -> str:
    """The same text whatever the byte-order mark and the line endings."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise UserError(f"data.path: cannot read {path}: {error.strerror}. Name a text file.") from error
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), "utf-8")
    remedy = "data.path takes plain text: save it as UTF-8."
    try:
        text = raw.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(encoding, errors="replace").count("\n") + 1
        raise UserError(f"{path}, line {line}: byte {error.start} is not {encoding.upper()}. {remedy}") from error
    if (position := text.find("\0")) >= 0:
        line = text.count("\n", 0, position) + 1
        raise UserError(f"{path}, line {line}: a NUL character, as in binary files or unmarked UTF-16. {remedy}")
    return text.replace("\r\n", "\n").replace("\r", "\n")
