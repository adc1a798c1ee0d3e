"""A tokenizer's files, on disk or on the Hub: its definition, and what the files beside that add to it."""

import json
import re
from pathlib import Path
from typing import Any

from moe.errors import UserError, require

DEFINITION, SETTINGS = "tokenizer.json", "tokenizer_config.json"
_TEMPLATE, _SPECIAL, _ADDED = "chat_template.jinja", "special_tokens_map.json", "added_tokens.json"
_HUB_SECONDS = 15
_CHOICES = "Set data.tokenizer to bytes, a Hub name such as openai-community/gpt2, a tokenizer.json or its folder."
_RESAVE = "Load the folder with transformers' AutoTokenizer, save it with save_pretrained, and use that copy."
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def find_definition(spec: str) -> Path:
    path = Path(spec).expanduser()
    if path.is_dir():
        path /= DEFINITION
    elif not path.exists() and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", spec) and path.suffix.lower() != ".json":
        path = _download(spec)
    require(path.is_file(), f"data.tokenizer={spec}: there is no file {path}. {_CHOICES}")
    return path


def read_tokenizer(path: Path) -> tuple[Any, dict[str, Any]]:
    """A tokenizer of the library, with the tokens that transformers would add to it, and its settings."""
    import tokenizers

    definition = _read_json(path)
    try:
        inner = tokenizers.Tokenizer.from_str(json.dumps(definition))
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"{path} is not a file of the tokenizers library: {error}. {_CHOICES}") from error
    settings, special, added = (
        _read_json(file) if file.is_file() else {} for file in map(path.with_name, (SETTINGS, _SPECIAL, _ADDED))
    )
    try:
        if "added_tokens_decoder" not in settings:  # which has replaced the two older files
            listed = {number: {"content": token} for token, number in added.items() if inner.token_to_id(token) is None}
            settings |= special | {"added_tokens_decoder": listed}
        _add_tokens(inner, settings, path)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"Cannot add the tokens that the files beside {path} list: {error}. {_RESAVE}") from error
    _require_agreement(definition, settings, path)
    if (template := path.with_name(_TEMPLATE)).is_file():
        try:
            settings["chat_template"] = template.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise UserError(f"{template}: byte {error.start} is not UTF-8. Save it as UTF-8.") from error
    return inner, {key: _content(value) if key.endswith("_token") else value for key, value in settings.items()}


def _add_tokens(inner: Any, settings: dict[str, Any], path: Path) -> None:
    from tokenizers import AddedToken

    for number, token in sorted((int(number), token) for number, token in settings["added_tokens_decoder"].items()):
        inner.add_tokens([AddedToken(token["content"], **{flag: token[flag] for flag in _FLAGS if flag in token})])
        if (given := inner.token_to_id(token["content"])) != number:
            raise ValueError(f"{token['content']!r} is listed as id {number}, and {path.name} makes it {given}")
    named = [settings.get(f"{name}_token") for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
    more = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    known = {token.content for token in inner.get_added_tokens_decoder().values()}
    tokens = map(_content, [*named, *(more.values() if isinstance(more, dict) else more)])
    inner.add_special_tokens([token for token in tokens if token and token not in known])


def _require_agreement(definition: dict[str, Any], settings: dict[str, Any], path: Path) -> None:
    """transformers rewrites the definition by these settings, in ways that depend on its version and on the class."""
    rules = json.dumps([definition.get("normalizer"), definition.get("pre_tokenizer")])
    defined = {
        "add_prefix_space": re.search(r'"add_prefix_space": true|"prepend_scheme": "(always|first)"|"Prepend"', rules),
        "do_lower_case": re.search(r'"lowercase": true|"Lowercase"', rules),
    }
    for key, found in defined.items():
        require(
            settings.get(key) in (None, bool(found)),
            f"{path.with_name(SETTINGS)} has {key}={str(settings.get(key)).lower()}, and {path.name} does the "
            f"opposite, so transformers may give other ids than we would. {_RESAVE}",
        )


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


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
        known = {file: try_to_load_from_cache(name, file) for file in (SETTINGS, DEFINITION)}
        if known[SETTINGS] is not None and isinstance(cached := known[DEFINITION], str):
            return Path(cached)
        # A download retries for minutes where a firewall drops packets; this asks once.
        get_hf_file_metadata(hf_hub_url(name, DEFINITION), timeout=_HUB_SECONDS)
        path = Path(hf_hub_download(name, DEFINITION))
        for file in (_TEMPLATE, _SPECIAL, _ADDED, SETTINGS):
            try:
                hf_hub_download(name, file)
            except EntryNotFoundError as error:
                # Settings that could not be fetched may exist, and name another end-of-text token than we would guess.
                if file == SETTINGS and isinstance(error, LocalEntryNotFoundError):
                    raise
        return path
    except Exception as error:  # of the Hub's client, or of whichever HTTP library its version uses
        reason = next((line for line in str(error).splitlines() if line), type(error).__name__)
        raise UserError(
            f"data.tokenizer={name} is no file or folder, and the Hub gave no {DEFINITION} for it: {reason}\n"
            f"{_CHOICES} A gated model needs `hf auth login`."
        ) from error
