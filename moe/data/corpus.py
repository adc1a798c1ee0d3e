"""From the `data` config to each source's sequences, split for training and validation."""

import contextlib
import functools
import hashlib
import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from moe.config.data import DataConfig, SourceConfig
from moe.data.cache import Entry, cache_folder, cached, derived
from moe.data.chat import tokens as chat
from moe.data.chat.packing import next_opening, pack
from moe.data.chat.template import ChatTemplate
from moe.data.encoding import encode_files
from moe.data.reading.files import find_files, format_of
from moe.data.reading.token_files import TokenFile, Tokens, checked_tokens, join, open_token_file
from moe.data.sequences import Chats, Sequences, Text
from moe.data.tokenizer import Tokenizer, load_tokenizer
from moe.errors import UserError, require

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    name: str | None  # None outside a mix
    weight: float
    train: Sequences
    validation: Sequences
    fingerprint: str  # of the tokens, so that a file may move or be saved anew, but not change


@dataclass(frozen=True)
class Corpus:
    sources: list[Source]
    tokenizer: Tokenizer
    as_served: bool = False  # documents begin with what the tokenizer puts before a prompt

    @property
    def fingerprint(self) -> str:
        if self.sources[0].name is None:
            return self.sources[0].fingerprint
        return _digest([(source.name, source.fingerprint) for source in self.sources])


def load_corpus(config: DataConfig, as_served: bool = False) -> Corpus:
    """Tokenizes on first use. Of the processes that call it together, one does the work and the others wait."""
    loader = _Loader(config, as_served)
    sources = [loader.split(source) for source in config.sources]
    leaks = {(key, loader.trained_on[text]) for text, key in loader.held_out.items() if text in loader.trained_on}
    for validating, training in sorted(leaks):
        log.warning(f"{validating}.val_path has text of {training}.path, so validation is trained on.")
    return Corpus(sources, loader.tokenizer, as_served)


def load_for_scoring(config: DataConfig) -> Corpus:
    """With all of each source as its validation part, as the tokenizer would serve it."""
    loader = _Loader(config, as_served=True)
    return Corpus([loader.whole(source) for source in config.sources], loader.tokenizer, as_served=True)


class _Loader:
    def __init__(self, config: DataConfig, as_served: bool) -> None:
        self.config, self.tokenizer = config, load_tokenizer(config.tokenizer)
        self.prefix = list(self.tokenizer.prefix) if as_served else []
        # Real files and fingerprints, each with the key of its source.
        self.trained_on: dict[Path | str, str] = {}
        self.held_out: dict[Path | str, str] = {}

    def split(self, source: SourceConfig) -> Source:
        files = self._find(source, "path")
        if source.val_path is not None:
            return self._with_own_validation(source, files)
        if isinstance(source.path, list) and len(source.path) > 1:
            log.warning(
                f"{source.key}.path lists {len(source.path)} entries, which are joined into one text whose end alone "
                f"validates{', and a file that it repeats may be trained on too' * _has_repeats(files)}. "
                "To weigh them and validate on each, make them sources of data.mix."
            )
        tokens, fingerprint = self._tokens(source, files)
        self._note(self.trained_on, source, files, fingerprint)
        at = int(len(tokens) * (1 - source.val_fraction))
        at = next_opening(tokens, at) if source.format == "chat" else at
        train, validation = (
            self._cut(source, files, tokens, fingerprint, *part) for part in ((0, at), (at, len(tokens)))
        )
        self._require_enough(source, train, validation, f"{source.key}.val_fraction={source.val_fraction}")
        return Source(source.name, source.weight, train, validation, fingerprint)

    def whole(self, source: SourceConfig) -> Source:
        require(
            source.val_path is None,
            f"{source.key}.val_path={source.val_path} would not be scored. Set it to null, and name it as a path.",
        )
        sequences, fingerprint = self._sequences(source, self._find(source, "path"))
        remedy = self._about_long_chats(sequences) or "Name a longer text."
        require(len(sequences), f"{source.key}.path={source.path} has nothing to score. {remedy}")
        return Source(source.name, source.weight, sequences, sequences, fingerprint)

    def _with_own_validation(self, source: SourceConfig, files: list[Path]) -> Source:
        held_out = self._find(source, "val_path")
        real = set(map(Path.resolve, held_out))
        others = [file for file in files if file.resolve() not in real]
        if 0 < len(others) < len(files):
            log.info(f"Left out {len(files) - len(others):,} file(s) of {source.key}.path that are in its val_path.")
        train, fingerprint = self._sequences(source, others or files)
        validation, own_fingerprint = self._sequences(source, held_out)
        self._note(self.trained_on, source, others or files, fingerprint)
        self._note(self.held_out, source, held_out, own_fingerprint)
        remedy = self._about_long_chats(validation) or "Name a longer text."
        require(len(validation), f"{source.key}.val_path={source.val_path} has nothing to validate on. {remedy}")
        self._require_enough(source, train, validation, f"{source.key}.val_path={source.val_path}")
        return Source(source.name, source.weight, train, validation, f"{fingerprint}-whole")

    def _note(self, record: dict[Path | str, str], source: SourceConfig, files: list[Path], fingerprint: str) -> None:
        if source.weight or record is self.held_out:
            record.update(dict.fromkeys([fingerprint, *map(Path.resolve, files)], source.key))

    def _require_enough(self, source: SourceConfig, train: Sequences, validation: Sequences, split_by: str) -> None:
        length = self.config.seq_len
        needs = f"data.seq_len={length} needs {length + 1} and 2" if source.format == "text" else "Each needs a chat"
        remedy = self._about_long_chats(train, validation) or f"{needs}. Use a longer text, or change those keys."
        require(
            (train.epoch or not source.weight) and len(validation),
            f"{source.key}.path={source.path} is too short: {split_by} leaves {train.size} tokens to train on and "
            f"{validation.size} to validate. {remedy}",
        )

    def _about_long_chats(self, *parts: Sequences) -> str | None:
        if lost := sum(part.tally.left_out for part in parts if isinstance(part, Chats)):
            return f"{lost:,} conversation(s) were too long for data.seq_len={self.config.seq_len}. Raise it."
        return None

    def _find(self, source: SourceConfig, name: str) -> list[Path]:
        require(
            source.path is not None or source.format == "text",
            "data.format=chat needs a file of conversations. Set data.path.",
        )
        with _explained(f"{source.key}.{name}"):
            return find_files(f"{source.key}.{name}", getattr(source, name))

    def _sequences(self, source: SourceConfig, files: list[Path]) -> tuple[Sequences, str]:
        tokens, fingerprint = self._tokens(source, files)
        return self._cut(source, files, tokens, fingerprint, 0, len(tokens)), fingerprint

    def _cut(
        self, source: SourceConfig, files: list[Path], tokens: Tokens, fingerprint: str, start: int, stop: int
    ) -> Sequences:
        config, end = self.config, self.tokenizer.end_of_text
        if source.format == "text":
            reopens = self.prefix == [end] and format_of(files[0]) != "tokens"  # ready tokens get no prefix
            return Text(tokens[start:stop], config.seq_len, end if config.document_mask else None, reopens)
        how = config.seq_len, config.long_chats == "truncate"
        entry = derived([chat.VERSION, fingerprint, start, stop, *how], lambda: pack(tokens[start:stop], *how))
        chats = Chats(self._open(entry, chat.CELL), config.seq_len)
        require(
            chats.tally.learned or not len(chats),
            f"No token of {source.key}'s chats for training or validation counts in the loss. Give the assistant's "
            'messages a "weight" other than 0.',
        )
        return chats

    def _tokens(self, source: SourceConfig, files: list[Path]) -> tuple[Tokens, str]:
        formats = [format_of(file) for file in files]
        with _explained(source.key + ".path"):
            if formats[0] == "tokens":
                return self._ready_tokens(source, files)
            if source.format == "chat":
                settings = ["chat", chat.VERSION, self.tokenizer.fingerprint, self._template.facts, formats]
                make = functools.partial(chat.encode_chats, files, self.tokenizer, self._template)
            else:
                settings = [self.tokenizer.fingerprint, source.text_field, formats, *self.prefix]
                make = functools.partial(encode_files, files, self.tokenizer, source, self.prefix)
            entry = cached(files, settings, make, store=True)
            return self._open(entry, chat.CELL if source.format == "chat" else self.tokenizer.dtype), entry.fingerprint

    def _ready_tokens(self, source: SourceConfig, files: list[Path]) -> tuple[Tokens, str]:
        require(
            source.format == "text",
            f"{files[0]} holds ready tokens, which do not say who speaks. Set {source.key}.format=text.",
        )
        vocab_size = self.tokenizer.vocab_size
        shards = [open_token_file(file, source, vocab_size) for file in files]
        settings = [vocab_size, [(shard.dtype.str, shard.offset) for shard in shards]]
        check = functools.partial(checked_tokens, shards, source, self.tokenizer, self.config.tokenizer)
        return join(shards, mapped=not self.config.mix), cached(files, settings, check, store=False).fingerprint

    def _open(self, entry: Entry, dtype: np.dtype) -> Tokens:
        file = TokenFile(cache_folder() / str(entry.name), dtype, 0, entry.size // dtype.itemsize)
        return join([file], mapped=not (self.config.mix or self.config.has_chats))

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, f"data.tokenizer={self.config.tokenizer}", self.config.chat_date)


@contextlib.contextmanager
def _explained(key: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        name = error.filename or "a file"
        raise UserError(f"{key}: cannot read {name}: {error.strerror}. Name files that you may read.") from error


def _has_repeats(files: list[Path]) -> bool:
    return len(set(map(Path.resolve, files))) < len(files)


def _digest(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()
