"""The Lightning data module. One training batch is one optimizer step: this rank's share of a global batch."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

from lightning import LightningDataModule

from moe.config.schema import Config
from moe.data.corpus import Corpus, load_corpus
from moe.data.stream import Batch, Consumed, TokenStream
from moe.data.summary import describe_corpus
from moe.data.tokenizer import load_tokenizer
from moe.errors import require
from moe.parallel.collectives import gather_from_ranks, on_every_rank, rank
from moe.runs.resume import ResumePoint, changed_keys, show

log = logging.getLogger(__name__)

STATE_VERSION = 1
# The keys of `data`, or of a source, that change no batch unless they change the tokens, which the fingerprint shows.
_FREE = ("path", "val_path", "tokenizer", "text_field", "token_dtype", "micro_batch", "max_val_tokens", "new_stage")


@dataclass(frozen=True)
class _Validation:
    """Read anew for each validation."""

    stream: TokenStream

    def __iter__(self) -> Iterator[Batch]:
        return self.stream.validation()


class TokenData(LightningDataModule):
    def __init__(self, stream: TokenStream) -> None:
        super().__init__()
        self.stream, self.fingerprint = stream, stream.corpus.fingerprint
        self.vocab_size = stream.corpus.tokenizer.vocab_size
        self.begins_a_stage = stream.earlier.step == stream.done

    def train_dataloader(self) -> TokenStream:
        return self.stream

    def val_dataloader(self) -> _Validation:
        return _Validation(self.stream)

    def state_dict(self) -> dict[str, Any]:
        """`earlier` lets a resume go on with this stage, and `consumed` lets it begin another."""
        stream = self.stream
        return {
            "version": STATE_VERSION,
            "as_served": stream.corpus.as_served,
            "fingerprints": {source.name: source.fingerprint for source in stream.corpus.sources if source.name},
            "earlier": asdict(stream.earlier),
            "consumed": asdict(stream.consumed(self.trainer.global_step if self.trainer else stream.done)),
        }


def open_data(config: Config, point: ResumePoint | None) -> TokenData:
    """For the steps after `point`. Every rank calls it together."""
    if point is None:
        corpus = load_on_ranks(config, lambda: load_corpus(config.data, as_served=config.init_from is not None))
        stream = TokenStream(corpus, config, rank())
    else:
        stream = _resumed_stream(config, point)
    describe_corpus(stream.corpus, config.data, stream.consumed(config.trainer.max_steps).by_fingerprint)
    return TokenData(stream)


def load_on_ranks(config: Config, load: Callable[[], Corpus]) -> Corpus:
    """Every rank calls it together."""
    loaded: list[Corpus] = []
    on_every_rank(lambda: loaded.append(load()))
    corpus, vocab_size = loaded[0], loaded[0].tokenizer.vocab_size
    named = "data.mix" if config.data.mix else f"data.path={config.data.path}"
    require(
        len(set(gather_from_ranks((corpus.fingerprint, *(len(each.validation) for each in corpus.sources))))) == 1,
        f"{named} is not the same text on every node. Put one copy on a shared disk.",
    )
    require(
        (config.model.vocab_size or vocab_size) >= vocab_size,
        f"model.vocab_size={config.model.vocab_size} is below the tokenizer's {vocab_size}. Raise it.",
    )
    return corpus


def _resumed_stream(config: Config, point: ResumePoint) -> TokenStream:
    state, step = point.progress.data or _implied_state(point), point.progress.step
    require(
        state["version"] <= STATE_VERSION,
        f"{point.path} has data of version {state['version']}, and we read up to {STATE_VERSION}. Upgrade moe-recipes.",
    )
    corpus = load_on_ranks(config, lambda: load_corpus(config.data, state["as_served"]))
    changes = _changes(config, corpus, point, state["fingerprints"])
    on_every_rank(lambda: _require_same_ids(config, corpus, point, same_batches=not changes))
    if not changes:
        return TokenStream(corpus, config, rank(), step, Consumed(**state["earlier"]))
    listed = "".join(f"\n  {each}" for each in changes)
    require(
        config.data.new_stage,
        f"Cannot resume {point.path} with other data:{listed}\nRepeat the run's overrides; its run.json lists them. "
        "To go on with this data and keep the optimizer, add data.new_stage=true.",
    )
    log.info(f"A new stage of the data begins after step {step}:{listed}")
    return TokenStream(corpus, config, rank(), step, Consumed(**state["consumed"]))


def _implied_state(point: ResumePoint) -> dict[str, Any]:
    """Of a checkpoint without one: its run had one corpus and one stage, and put nothing before a document."""
    progress, data = point.progress, point.progress.config["data"]
    tokens = progress.step * data["global_batch"] * data["seq_len"]
    consumed = asdict(Consumed(progress.step, tokens, {}, {progress.data_fingerprint: tokens}))
    return {"version": 1, "as_served": False, "fingerprints": {}, "earlier": {}, "consumed": consumed}


def _changes(config: Config, corpus: Corpus, point: ResumePoint, fingerprints: dict[str, str]) -> list[str]:
    """What would make the batches differ from those of the checkpoint's run."""
    keys = changed_keys(point, config).items()
    changes = [text for key, text in keys if key.startswith("data.") and key.rpartition(".")[2] not in _FREE]
    if corpus.fingerprint == point.progress.data_fingerprint:
        return changes
    now = {source.name: source.fingerprint for source in corpus.sources if source.name}
    if not (now or fingerprints):
        then = point.progress.config["data"]
        held_out = f", with data.val_path={show(then.get('val_path'))}" * (then.get("val_path") != config.data.val_path)
        origin = f"{show(then['path'])}{held_out}"
        return [*changes, f"data.path={show(config.data.path)} (the checkpoint read other tokens, from {origin})"]
    for name in sorted(name for name in now | fingerprints if now.get(name) != fingerprints.get(name)):
        what = "is gone" if name not in now else "is new" if name not in fingerprints else "has other tokens"
        changes.append(f"data.mix.{name} {what}")
    return changes


def _require_same_ids(config: Config, corpus: Corpus, point: ResumePoint, same_batches: bool) -> None:
    """No stage may change what an id means, and no resume the size of the model's vocabulary."""
    has_copy = (point.path / "tokenizer.json").is_file()
    then, now = load_tokenizer(str(point.path) if has_copy else "bytes"), corpus.tokenizer
    fits = config.model.vocab_size is not None or then.vocab_size == now.vocab_size
    remedy = f"Copy the two tokenizer*.json files of {point.path} to a folder, and set data.tokenizer to that."
    require(
        then.fingerprint == now.fingerprint or (same_batches and fits),
        f"Cannot resume {point.path} with other data: data.tokenizer={config.data.tokenizer} is not the tokenizer that "
        f"it was trained with. {remedy if has_copy else 'Set data.tokenizer=bytes.'}",
    )
