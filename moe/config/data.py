"""What describes the corpus and the batches. conf/data/ explains each key."""

from dataclasses import dataclass
from typing import Any

from moe.config.limits import require_within_limits
from moe.errors import require, require_choice, require_positive


@dataclass(kw_only=True)
class DataConfig:
    path: Any  # str | list[str] | None, a union that OmegaConf's schemas cannot hold
    tokenizer: str
    text_field: str = "text"
    token_dtype: str = "uint16"
    seq_len: int
    global_batch: int
    micro_batch: int | None
    val_fraction: float
    max_val_tokens: int | None

    def __post_init__(self) -> None:
        require_within_limits("data", self)
        require(
            self.path is None or (self.paths and all(self.paths)),
            f"data.path={self.path} must be a file, a folder, a glob, or a list of them: data.path=[a.txt,b.txt].",
        )
        if self.path is not None:
            self.path = self.paths if isinstance(self.path, list | tuple) else self.paths[0]  # as text
        require(self.tokenizer, "data.tokenizer is empty. Set it to bytes, a Hub name or a tokenizer.json.")
        require_choice("data.token_dtype", self.token_dtype, ("uint16", "uint32"))
        require_positive("data", self, "seq_len", "global_batch", "micro_batch", "max_val_tokens")
        require(0 < self.val_fraction < 1, f"data.val_fraction={self.val_fraction} must be between 0 and 1.")

    @property
    def paths(self) -> list[str]:
        """`path` as a list, with "" for what is no name. Hydra reads a folder called 2024 as a number."""
        entries = [] if self.path is None else self.path if isinstance(self.path, list | tuple) else [self.path]
        return ["" if entry is None or isinstance(entry, list | dict) else str(entry) for entry in entries]
