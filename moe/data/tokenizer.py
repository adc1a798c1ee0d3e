"""Turning text into ids: UTF-8 bytes, or any tokenizer of the `tokenizers` library."""

import contextlib
import functools
import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from moe.config.data import DataConfig
from moe.errors import UserError, require

BYTE_VOCABULARY = 256
_DEFINITION, _SETTINGS = "tokenizer.json", "tokenizer_config.json"
_HUB_SECONDS = 15
_CHOICES = "Set data.tokenizer to bytes, a Hub name such as openai-community/gpt2, a tokenizer.json or its folder."
# For a tokenizer whose settings name no `eos_token`, as GPT-2's do not.
_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
# Other settings make transformers change the definition as it loads it, and so give other ids than ours.
_KEPT = ("bos_token", "pad_token", "unk_token", "chat_template", "model_max_length", "split_special_tokens")


class Tokenizer(ABC):
    vocab_size: int
    end_of_text: int

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """The text's ids, with nothing put before or after them."""

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        """`encode` of each text as `dtype`, on all cores."""

    def encode_prompt(self, text: str) -> list[int]:
        """`encode`, with the begin-of-text token that a pretrained model's tokenizer may add."""
        return self.encode(text)

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """Bytes that are not UTF-8 become U+FFFD."""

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

        We train without a begin-of-text token, so only a `pretrained` model's tokenizer goes on adding its own.
        """
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in self._files(pretrained).items():
            (folder / name).write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8")


class ByteTokenizer(Tokenizer):
    vocab_size = BYTE_VOCABULARY
    end_of_text = 255  # UTF-8 never uses this byte
    fingerprint = "bytes"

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

    def encode(self, text: str) -> list[int]:
        with _explained():
            return self._inner.encode(text, add_special_tokens=False).ids

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        with _explained():
            encodings = self._inner.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, self.dtype) for encoding in encodings]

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
        return {_DEFINITION: definition, _SETTINGS: self._settings | generic}


def load_tokenizer(spec: str) -> Tokenizer:
    """`spec` is `bytes`, a tokenizer.json, a folder that holds one, or a name on the Hugging Face Hub."""
    if spec == "bytes":
        return ByteTokenizer()
    path = Path(spec).expanduser()
    if path.is_dir():
        path /= _DEFINITION
    elif not path.exists() and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", spec) and path.suffix.lower() != ".json":
        path = _download(spec)
    require(path.is_file(), f"data.tokenizer={spec}: there is no file {path}. {_CHOICES}")
    return _read(path)


def vocab_size_of(config: DataConfig) -> int:
    return load_tokenizer(config.tokenizer).vocab_size


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"data.tokenizer cannot encode this text: {error}. Choose another tokenizer.") from error


def _read(path: Path) -> Tokenizer:
    import tokenizers

    definition = _read_json(path)
    try:
        inner = tokenizers.Tokenizer.from_str(json.dumps(definition))
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"{path} is not a file of the tokenizers library: {error}. {_CHOICES}") from error
    settings = _read_json(path.with_name(_SETTINGS)) if path.with_name(_SETTINGS).is_file() else {}
    if (template := path.with_name("chat_template.jinja")).is_file():
        settings["chat_template"] = template.read_text(encoding="utf-8")
    for key in [key for key in settings if key.endswith("_token") and isinstance(settings[key], dict)]:
        settings[key] = settings[key].get("content")
    ends = [settings.get("eos_token"), *_USUAL_ENDS]
    end = next((each for each in ends if isinstance(each, str) and inner.token_to_id(each) is not None), None)
    if end is None:
        raise UserError(
            f"{path} has no end-of-text token to put between documents. Name one of its tokens in a {_SETTINGS} "
            'beside it: {"eos_token": "..."}.'
        )
    tokenizer = LibraryTokenizer(inner, end, settings)
    is_bytes = tokenizer.vocab_size == BYTE_VOCABULARY and tokenizer._files() == ByteTokenizer()._files()
    return ByteTokenizer() if is_bytes else tokenizer


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path} as JSON: {error}. {_CHOICES}") from error
    require(isinstance(content, dict), f"{path} holds no JSON object. {_CHOICES}")
    return content


def _download(name: str) -> Path:
    """A copy from an earlier run comes first: compute nodes are often offline, and the ids must not change mid-run."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        known = {file: try_to_load_from_cache(name, file) for file in (_SETTINGS, _DEFINITION)}
        if known[_SETTINGS] is not None and isinstance(cached := known[_DEFINITION], str):
            return Path(cached)
        # A download retries for minutes where a firewall drops packets; this asks once.
        get_hf_file_metadata(hf_hub_url(name, _DEFINITION), timeout=_HUB_SECONDS)
        path = Path(hf_hub_download(name, _DEFINITION))
        for file in ("chat_template.jinja", _SETTINGS):
            try:
                hf_hub_download(name, file)
            except EntryNotFoundError as error:
                # Settings that could not be fetched may exist, and name another end-of-text token than we would guess.
                if file == _SETTINGS and isinstance(error, LocalEntryNotFoundError):
                    raise
        return path
    except Exception as error:  # of the Hub's client, or of whichever HTTP library its version uses
        reason = next((line for line in str(error).splitlines() if line), type(error).__name__)
        raise UserError(
            f"data.tokenizer={name} is no file or folder, and the Hub gave no {_DEFINITION} for it: {reason}\n"
            f"{_CHOICES} A gated model needs `hf auth login`."
        ) from error
