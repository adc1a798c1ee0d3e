"""What describes the corpus and the batches. conf/data/ explains each key."""

from dataclasses import dataclass

from moe.config.errors import require, require_choice, require_positive


@dataclass(kw_only=True)
class DataConfig:
    path: str | None
    tokenizer: str
    seq_len: int
    global_batch: int
    micro_batch: int | None
    val_fraction: float
    max_val_tokens: int | None

    def __post_init__(self) -> None:
        require_choice("data.tokenizer", self.tokenizer, ("bytes",))
        require_positive("data", self, "seq_len", "global_batch", "micro_batch", "max_val_tokens")
        require(0 < self.val_fraction < 1, f"data.val_fraction={self.val_fraction} must be between 0 and 1.")
