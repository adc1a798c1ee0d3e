"""What a user should know of the data before a run spends time on it."""

import logging
from collections.abc import Mapping

import numpy as np

from moe.config.data import DataConfig
from moe.data.corpus import Corpus, Source
from moe.data.sequences import Chats, Sequences, Text

log = logging.getLogger(__name__)

_LONGEST_DOCUMENT = 1 << 22  # tokens that are searched for the end of one


def describe_corpus(corpus: Corpus, data: DataConfig, read: Mapping[str, int] | None = None) -> None:
    """Logs each source's size and share, and its epochs if `read` has the run's tokens by fingerprint."""
    weights = sum(source.weight for source in corpus.sources)
    for source, given in zip(corpus.sources, data.sources, strict=True):
        origin = given.path or "Python's standard library, since data.path is not set"
        title = "Data" if source.name is None else f"Data {source.name}, {source.weight / weights:.1%} of the mix"
        line = f"{title}: {source.train.size:,} tokens to train on, from {origin}."
        if read is not None:
            epochs = read[source.fingerprint] / data.seq_len / max(1, source.train.epoch)
            line += f" The run makes {epochs:,.{2 if epochs >= 0.1 else 4}f} epochs of them."
        log.info(line)
        if source.train.epoch < data.global_batch * source.weight / weights:
            log.warning(f"{given.key}.path has only {source.train.epoch:,} sequence(s), so a batch repeats some.")
        describe_packing(source, data, source.train, source.validation)
    _warn_of_twins(corpus)


def describe_packing(source: Source, data: DataConfig, *parts: Sequences) -> None:
    """Logs what became of its conversations, or that a document mask finds no documents in it."""
    of = "" if source.name is None else f" of {source.name}"
    if isinstance(first := parts[0], Text):
        if first.end is not None and not (np.asarray(first.tokens[:_LONGEST_DOCUMENT]) == first.end).any():
            log.warning(
                f"The first {min(first.size, _LONGEST_DOCUMENT):,} tokens{of} have no end-of-text token, so "
                "data.document_mask takes them for one document."
            )
        return
    tallies = [part.tally for part in parts if isinstance(part, Chats)]
    chats, long, lost, tokens, learned = (
        sum(getattr(tally, name) for tally in tallies)
        for name in ("conversations", "too_long", "left_out", "tokens", "learned")
    )
    sequences = sum(map(len, parts))
    log.info(
        f"Chats{of}: {chats - lost:,} conversations fill {tokens / (sequences * data.seq_len):.1%} of {sequences:,} "
        f"sequences, and {learned / tokens:.1%} of their tokens count in the loss."
    )
    if long:
        done = f"{long - lost:,} were truncated, and {lost:,} dropped as nothing of the assistant's would be left"
        if data.long_chats == "drop":
            done = "they were dropped. data.long_chats=truncate keeps their beginnings"
        log.warning(f"{long:,} of {chats:,} conversations{of} were too long for data.seq_len={data.seq_len}: {done}.")


def _warn_of_twins(corpus: Corpus) -> None:
    names: dict[str, str | None] = {}
    for source in corpus.sources:
        if (twin := names.setdefault(source.fingerprint, source.name)) != source.name:
            log.warning(f"data.mix.{twin} and data.mix.{source.name} are the same tokens, read in the same order.")
