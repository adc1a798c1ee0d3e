"""What describes the corpus and the batches. conf/data/ explains each key."""

import datetime
import math
import re
from dataclasses import dataclass, field, fields
from typing import Any

from moe.config.limits import MOST_SOURCES, require_within_limits
from moe.errors import UserError, require, require_choice, require_positive

TOKEN_DTYPES = ("uint8", "uint16", "uint32", "int32", "int64", "uint64")
# A source of a mix may set these, and has the value in `data` otherwise.
_INHERITED = ("format", "text_field", "token_dtype", "val_fraction")


@dataclass(kw_only=True)
class SourceConfig:
    """One corpus: an entry of `data.mix`, or what `data` itself names."""

    name: str | None  # None outside a mix
    path: Any = None
    val_path: Any = None
    weight: float = 1
    format: str
    text_field: str
    token_dtype: str
    val_fraction: float

    def __post_init__(self) -> None:
        self.path, self.val_path = _names(f"{self.key}.path", self.path), _names(f"{self.key}.val_path", self.val_path)
        self.text_field = str(self.text_field)
        require_choice(f"{self.key}.format", str(self.format), ("text", "chat"))
        require_choice(f"{self.key}.token_dtype", str(self.token_dtype), TOKEN_DTYPES)
        require(
            type(self.val_fraction) is float and 0 < self.val_fraction < 1,
            f"{self.key}.val_fraction={self.val_fraction} must be between 0 and 1.",
        )
        require(
            type(self.weight) in (int, float) and 0 <= self.weight < math.inf,
            f"{self.key}.weight={self.weight} must be a finite number, 0 or more.",
        )

    @property
    def key(self) -> str:
        return "data" if self.name is None else f"data.mix.{self.name}"


SOURCE_KEYS = tuple(each.name for each in fields(SourceConfig) if each.name != "name")


@dataclass(kw_only=True)
class DataConfig:
    path: Any  # str | list[str] | None, a union that OmegaConf's schemas cannot hold
    val_path: Any = None
    mix: dict[str, Any] = field(default_factory=dict)  # a name -> some of `SOURCE_KEYS`, or None
    format: str = "text"
    tokenizer: str
    text_field: str = "text"
    token_dtype: str = "uint16"
    document_mask: bool = False
    long_chats: str = "drop"
    chat_date: str = "2025-01-01"
    seq_len: int
    global_batch: int
    micro_batch: int | None
    val_fraction: float
    max_val_tokens: int | None
    new_stage: bool = False

    def __post_init__(self) -> None:
        require_within_limits("data", self)
        self.path, self.val_path = _names("data.path", self.path), _names("data.val_path", self.val_path)
        require(self.tokenizer, "data.tokenizer is empty. Set it to bytes, a Hub name or a tokenizer.json.")
        require_positive("data", self, "seq_len", "global_batch", "micro_batch", "max_val_tokens")
        require_choice("data.long_chats", self.long_chats, ("drop", "truncate"))
        try:
            datetime.date.fromisoformat(self.chat_date)
        except ValueError:
            raise UserError(f"data.chat_date={self.chat_date} must be a date such as 2025-01-31.") from None
        self.mix = {str(name): keys for name, keys in self.mix.items() if keys is not None}
        self._source(None, {})  # the values that a mix inherits are refused under their own keys
        if self.mix:
            self._check_mix()

    @property
    def sources(self) -> list[SourceConfig]:
        """By name, so that the order in which they were typed does not matter."""
        if not self.mix:
            return [self._source(None, {"path": self.path, "val_path": self.val_path})]
        return [self._source(name, self.mix[name]) for name in sorted(self.mix)]

    @property
    def has_chats(self) -> bool:
        return any(source.format == "chat" for source in self.sources)

    def _source(self, name: str | None, keys: dict[str, Any]) -> SourceConfig:
        given = {key: value for key, value in keys.items() if value is not None}
        return SourceConfig(name=name, **{key: getattr(self, key) for key in _INHERITED} | given)

    def _check_mix(self) -> None:
        require(
            len(self.mix) <= MOST_SOURCES,
            f"data.mix has {len(self.mix):,} sources, above the limit of {MOST_SOURCES:,}. Give some a list of paths.",
        )
        for key in ("path", "val_path"):
            require(
                getattr(self, key) is None,
                f"data.{key}={getattr(self, key)} cannot be set beside data.mix. Move it to +data.mix.NAME.{key}, "
                f"and set data.{key}=null.",
            )
        for name, keys in self.mix.items():
            require(
                re.fullmatch(r"[\w-]{1,100}", name),
                f"data.mix has a source called {name[:100]!r}. Use at most 100 letters, digits, _ and -.",
            )
            example = f"Add +data.mix.{name}.path=FILES."
            require(isinstance(keys, dict), f"data.mix.{name}={keys} must have keys of its own. {example}")
            for key in keys:
                require(
                    key in SOURCE_KEYS, f"data.mix.{name}.{key} is unknown. A source has: {', '.join(SOURCE_KEYS)}."
                )
            require(keys.get("path") is not None, f"data.mix.{name} names no files. {example}")
        if 0 < len(bare := [name for name, keys in self.mix.items() if keys.get("weight") is None]) < len(self.mix):
            raise UserError(f"data.mix.{bare[0]} has no weight, and others have. Add +data.mix.{bare[0]}.weight=1.")
        require(any(source.weight for source in self.sources), "Every weight of data.mix is 0. Raise one.")


def _names(key: str, path: Any) -> str | list[str] | None:
    """As text, since Hydra reads a folder called 2024 as a number."""
    if path is None:
        return None
    entries = path if isinstance(path, list | tuple) else [path]
    require(
        entries and not any(entry in (None, "") or isinstance(entry, list | dict) for entry in entries),
        f"{key}={path} must be a file, a folder, a glob, or a list of them: {key}=[a.txt,b.txt].",
    )
    return list(map(str, entries)) if entries is path else str(path)
