"""The Lightning data module. One training batch is one optimizer step: this rank's share of a global batch."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

from lightning import LightningDataModule

from moe.config.schema import Config
from moe.data.corpus import Corpus, load_corpus
from moe.data.stream import Batch, TokenStream
from moe.errors import require
from moe.parallel.collectives import gather_from_ranks, on_every_rank, rank
from moe.runs.resume import ResumePoint, changed_keys, show

log = logging.getLogger(__name__)

# The keys of `data` that a resume may change: they say where the tokens lie, or how a step's batch is cut.
_FREE = ("path", "tokenizer", "text_field", "token_dtype", "micro_batch", "max_val_tokens")


@dataclass(frozen=True)
class _Validation:
    """Read anew for each validation."""

    stream: TokenStream

    def __iter__(self) -> Iterator[Batch]:
        return self.stream.validation()


class TokenData(LightningDataModule):
    def __init__(self, stream: TokenStream) -> None:
        super().__init__()
        self.stream, self.vocab_size, self.fingerprint = stream, stream.corpus.vocab_size, stream.corpus.fingerprint

    def train_dataloader(self) -> TokenStream:
        return self.stream

    def val_dataloader(self) -> _Validation:
        return _Validation(self.stream)


def open_data(config: Config, point: ResumePoint | None) -> TokenData:
    """For the steps after `point`. Every rank calls it together."""
    corpus = _load_checked_corpus(config)
    if point is not None:
        _check_same_batches(config, corpus, point)
    return TokenData(TokenStream(corpus, config, rank(), point.progress.step if point else 0))


def _check_same_batches(config: Config, corpus: Corpus, point: ResumePoint) -> None:
    changes = changed_keys(point, config).items()
    refused = [text for key, text in changes if key.startswith("data.") and key.removeprefix("data.") not in _FREE]
    if corpus.fingerprint != point.progress.data_fingerprint:
        then = point.progress.config["data"]["path"]
        refused.append(f"data.path={show(config.data.path)} (the checkpoint read other tokens, from {show(then)})")
    require(
        not refused,
        "\n  ".join([f"Cannot resume {point.path} with other data:", *refused])
        + "\nRepeat the run's overrides; its run.json lists them.",
    )


def _load_checked_corpus(config: Config) -> Corpus:
    loaded: list[Corpus] = []
    on_every_rank(lambda: loaded.append(load_corpus(config.data)))
    corpus = loaded[0]
    require(
        len(set(gather_from_ranks(corpus.fingerprint))) == 1,
        f"data.path={config.data.path} is not the same text on every node. Put one copy on a shared disk.",
    )
    require(
        (config.model.vocab_size or corpus.vocab_size) >= corpus.vocab_size,
        f"model.vocab_size={config.model.vocab_size} is below the tokenizer's {corpus.vocab_size}. Raise it.",
    )
    source = config.data.path or "Python's standard library, since data.path is not set"
    log.info(f"Data: {len(corpus.train):,} tokens to train on, from {source}.")
    return corpus
