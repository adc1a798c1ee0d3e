"""Turning text into ids: UTF-8 bytes, or any tokenizer of the `tokenizers` library."""

import contextlib
import functools
import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from moe.config.data import DataConfig
from moe.data.reading.tokenizer_files import DEFINITION, SETTINGS, find_definition, read_tokenizer
from moe.errors import UserError

BYTE_VOCABULARY = 256
_LONGEST_CHARACTER = 8  # tokens, which may each end within another character
# For a tokenizer whose settings name no `eos_token`, as GPT-2's do not.
_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
# Other settings make transformers change the definition as it loads it, and so give other ids than ours.
_KEPT = ("bos_token", "pad_token", "unk_token", "chat_template", "model_max_length", "split_special_tokens")


class Tokenizer(ABC):
    vocab_size: int
    end_of_text: int
    prefix: Sequence[int] = ()  # what a pretrained model's tokenizer puts before a text, such as <s>
    chat_template: str | None = None
    named_tokens: Mapping[str, str] = {}  # such as eos_token, for the template
    added_tokens: Sequence[str] = ()

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """The text's ids, with nothing put before or after them."""

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        """`encode` of each text as `dtype`, on all cores."""

    def encode_with_offsets(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        """`encode_batch`, with the characters [tokens, 2] at which each token starts and ends. For chat templates."""
        raise NotImplementedError

    @property
    @abstractmethod
    def byte_lengths(self) -> np.ndarray:
        """How many bytes of UTF-8 each id stands for. A special token stands for none."""

    def encode_prompt(self, text: str) -> list[int]:
        """`encode`, with the begin-of-text token that a pretrained model's tokenizer may add."""
        return self.encode(text)

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """Bytes that are not UTF-8 become U+FFFD."""

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Each token's part of their text. A character that several tokens spell belongs to the last of them."""
        pieces, start = [], 0
        for stop in range(1, len(ids) + 1):
            context = max(0, start - 1)  # a token's text can depend on its not being the first
            piece = self.decode(ids[context:stop])[len(self.decode(ids[context:start])) :]
            waits = piece.endswith("\ufffd") and stop - start < _LONGEST_CHARACTER and stop < len(ids)
            pieces.append("" if waits else piece)
            start = start if waits else stop
        return pieces

    def decode_stream(self, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
        """The text that `tokens` add to `prompt`, in pieces as they come."""
        # Decoded with all that precedes it, since a token's text can depend on that: a leading space, say.
        ids, done = list(prompt), len(self.decode(prompt))
        for token in tokens:
            ids.append(token)
            # A character whose last bytes are still to come looks invalid, and is held back.
            if piece := self.decode(ids).rstrip("\ufffd")[done:]:
                done += len(piece)
                yield piece
        yield self.decode(ids)[done:]

    @abstractmethod
    def _files(self, pretrained: bool = False) -> dict[str, Any]:
        """What `save` writes, by file name."""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Equal only for tokenizers that give the same ids."""

    @functools.cached_property
    def dtype(self) -> np.dtype:
        """The narrowest that holds every id."""
        return np.min_scalar_type(self.vocab_size - 1).newbyteorder("<")

    def save(self, folder: Path, pretrained: bool = False) -> None:
        """For transformers' `AutoTokenizer` and for `load_tokenizer`.

        A model from scratch is trained without a begin-of-text token, so only a `pretrained` one's goes on adding it.
        """
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in self._files(pretrained).items():
            (folder / name).write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8")


class ByteTokenizer(Tokenizer):
    vocab_size = BYTE_VOCABULARY
    end_of_text = 255  # UTF-8 never uses this byte
    fingerprint = "bytes"
    byte_lengths = (np.arange(BYTE_VOCABULARY) != end_of_text).astype(np.int64)

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(ids).decode(errors="replace")

    def _files(self, pretrained: bool = False) -> dict[str, Any]:
        from tokenizers import Tokenizer, decoders, models, pre_tokenizers

        # The byte-level alphabet: a printable byte stands for itself, and the others for the characters from 256 on.
        spare = iter(range(256, 512))
        names = [chr(byte if chr(byte).isprintable() and byte != 32 else next(spare)) for byte in range(255)]
        end = _USUAL_ENDS[0]
        inner = Tokenizer(models.BPE({name: byte for byte, name in enumerate([*names, end])}, []))
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        inner.decoder = decoders.ByteLevel()
        inner.add_special_tokens([end])
        return LibraryTokenizer(inner, end, {"split_special_tokens": True})._files()


class LibraryTokenizer(Tokenizer):
    def __init__(self, inner: Any, end: str, settings: dict[str, Any]) -> None:
        # A definition may carry the choices of a fine-tuning run, which would cut documents short or vary their ids.
        inner.no_truncation()
        inner.no_padding()
        self._post_processor = json.loads(inner.to_str())["post_processor"] if inner.post_processor else None
        self._processor = inner.post_processor
        inner.post_processor = None
        if getattr(inner.model, "dropout", None):
            inner.model.dropout = None
        inner.encode_special_tokens = bool(settings.get("split_special_tokens"))
        self._inner = inner
        self._settings = {key: settings[key] for key in _KEPT if settings.get(key)} | {"eos_token": end}
        self.vocab_size = max(inner.get_vocab().values()) + 1  # ids may have gaps
        self.end_of_text = inner.token_to_id(end)
        self.named_tokens = {key: value for key, value in self._settings.items() if key.endswith("_token")}
        self.added_tokens = [token.content for token in inner.get_added_tokens_decoder().values()]
        self.chat_template = _default_template(settings.get("chat_template"))
        if self._processor:
            text = inner.encode(end, add_special_tokens=False)
            served = self._processor.process(text)
            self.prefix = served.ids[: served.special_tokens_mask.index(0)]

    def encode(self, text: str) -> list[int]:
        with _explained():
            return self._inner.encode(text, add_special_tokens=False).ids

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        with _explained():
            encodings = self._inner.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, self.dtype) for encoding in encodings]

    def encode_with_offsets(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        with _explained():
            encodings = self._inner.encode_batch(texts, add_special_tokens=False)
        return [(np.array(each.ids, self.dtype), np.array(each.offsets).reshape(-1, 2)) for each in encodings]

    @functools.cached_property
    def byte_lengths(self) -> np.ndarray:
        inner, lengths = self._inner, np.zeros(self.vocab_size, np.int64)
        definition, vocabulary = json.loads(inner.to_str()), inner.get_vocab(with_added_tokens=False)
        ids = list(vocabulary.values())
        if '"ByteLevel"' in json.dumps([definition["pre_tokenizer"], definition["decoder"]]):
            lengths[ids] = list(map(len, vocabulary))  # it spells a byte as a character
        else:  # after another token, since the first of a text loses its space
            before = len(self.decode([self.end_of_text]).encode())
            texts = inner.decode_batch([[self.end_of_text, each] for each in ids], skip_special_tokens=False)
            lengths[ids] = [len(text.encode()) - before for text in texts]
            lengths[[each for token, each in vocabulary.items() if re.fullmatch("<0x[0-9A-F]{2}>", token)]] = 1
        for each, token in inner.get_added_tokens_decoder().items():
            lengths[each] = 0 if token.special else len(token.content.encode())
        lengths[self.end_of_text] = 0
        return lengths

    def encode_prompt(self, text: str) -> list[int]:
        with _explained():
            encoding = self._inner.encode(text, add_special_tokens=False)
        return (self._processor.process(encoding) if self._processor else encoding).ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._inner.decode(ids, skip_special_tokens=False)

    @functools.cached_property
    def fingerprint(self) -> str:
        facts = f"{self.end_of_text} {self._inner.encode_special_tokens} {self._inner.to_str()}"
        return hashlib.sha256(facts.encode()).hexdigest()

    def _files(self, pretrained: bool = False) -> dict[str, Any]:
        generic = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
        definition = json.loads(self._inner.to_str()) | {"post_processor": self._post_processor if pretrained else None}
        return {DEFINITION: definition, SETTINGS: self._settings | generic}


def load_tokenizer(spec: str) -> Tokenizer:
    """`spec` is `bytes`, a tokenizer.json, a folder that holds one, or a name on the Hugging Face Hub."""
    if spec == "bytes":
        return ByteTokenizer()
    path = find_definition(spec)
    inner, settings = read_tokenizer(path)
    ends = [settings.get("eos_token"), *_USUAL_ENDS]
    end = next((each for each in ends if isinstance(each, str) and inner.token_to_id(each) is not None), None)
    if end is None:
        raise UserError(
            f"{path} has no end-of-text token to put between documents. Name one of its tokens in a {SETTINGS} "
            'beside it: {"eos_token": "..."}.'
        )
    tokenizer = LibraryTokenizer(inner, end, settings)
    is_bytes = tokenizer.vocab_size == BYTE_VOCABULARY and tokenizer._files() == ByteTokenizer()._files()
    return ByteTokenizer() if is_bytes else tokenizer


def vocab_size_of(config: DataConfig) -> int:
    return load_tokenizer(config.tokenizer).vocab_size


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"data.tokenizer cannot encode this text: {error}. Choose another tokenizer.") from error


def _default_template(given: Any) -> str | None:
    """Some tokenizers list several by name."""
    if isinstance(given, list):
        given = next(
            (each.get("template") for each in given if isinstance(each, dict) and each.get("name") == "default"), None
        )
    return given if isinstance(given, str) else None
