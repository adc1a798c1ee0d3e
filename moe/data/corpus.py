"""From `data.path` to tokens, split for training and validation."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from moe.config.data import DataConfig
from moe.data.cache import cache_folder, cached
from moe.data.encoding import encode_files
from moe.data.files import find_files, format_of
from moe.data.token_files import Shards, TokenFile, checked_tokens, join, open_token_file
from moe.data.tokenizer import BYTE_VOCABULARY, Tokenizer, load_tokenizer
from moe.errors import UserError, require

__all__ = ["BYTE_VOCABULARY", "Corpus", "Tokens", "load_corpus"]

Tokens = np.ndarray | Shards


@dataclass(frozen=True)
class Corpus:
    train: Tokens
    validation: Tokens
    vocab_size: int
    fingerprint: str  # of the tokens, so that a file may move or be saved anew, but not change


def load_corpus(config: DataConfig) -> Corpus:
    """Tokenizes on first use. Of the processes that call it together, one does the work and the others wait."""
    try:
        files = find_files(config)
        tokenizer = load_tokenizer(config.tokenizer)
        load = _load_tokens if format_of(files[0]) == "tokens" else _load_text
        tokens, fingerprint = load(files, config, tokenizer)
    except OSError as error:
        name = error.filename or config.path
        raise UserError(f"data.path: cannot read {name}: {error.strerror}. Name files that you may read.") from error
    split = int(len(tokens) * (1 - config.val_fraction))
    require(
        split > config.seq_len and len(tokens) - split >= 2,
        f"data.path={config.path} is too short: data.val_fraction={config.val_fraction} leaves {split} tokens to train "
        f"on and {len(tokens) - split} to validate, and data.seq_len={config.seq_len} needs {config.seq_len + 1} "
        "and 2. Use a longer text, or change those keys.",
    )
    return Corpus(tokens[:split], tokens[split:], tokenizer.vocab_size, fingerprint)


def _load_text(files: list[Path], config: DataConfig, tokenizer: Tokenizer) -> tuple[Tokens, str]:
    settings = [tokenizer.fingerprint, config.text_field, [format_of(file) for file in files]]
    entry = cached(files, settings, lambda: encode_files(files, tokenizer, config.text_field), store=True)
    stored = TokenFile(cache_folder() / str(entry.name), tokenizer.dtype, 0, entry.size // tokenizer.dtype.itemsize)
    return stored.mapped(), entry.fingerprint


def _load_tokens(files: list[Path], config: DataConfig, tokenizer: Tokenizer) -> tuple[Tokens, str]:
    shards = [open_token_file(file, config, tokenizer.vocab_size) for file in files]
    settings = [tokenizer.vocab_size, [(shard.dtype.str, shard.offset) for shard in shards]]
    entry = cached(files, settings, lambda: checked_tokens(shards, config, tokenizer), store=False)
    return join(shards), entry.fingerprint
