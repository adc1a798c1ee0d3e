"""What a Hugging Face checkpoint says beside its weights and its tokenizer. A run carries it to its export."""

import json
import re
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from moe.data.reading.tokenizer_files import SETTINGS
from moe.data.tokenizer import Tokenizer
from moe.errors import UserError, require
from moe.hub.files import read_json, write_json

FORMAT_VERSION = 1
ORIGIN, GENERATION, TEMPLATES = "origin.json", "generation_config.json", "additional_chat_templates"
_OF_TOKENS = re.compile(r".*_(token_id|ids)|.*suppress_tokens|sequence_bias")
# What transformers' tokenizer does beside giving ids. Our own tokenizer keeps the rest.
_OF_TOKENIZER = re.compile(r"(padding|truncation)_side|clean_up_tokenization_spaces|\w+_token|\w+_special_tokens")
_TEMPLATE_NAME = re.compile(r"\w[\w .-]*")


@dataclass(frozen=True)
class Origin:
    """A model that was trained from scratch has the empty one."""

    model_type: str | None = None
    token_ids: dict[str, Any] = field(default_factory=dict)  # of config.json
    generation: dict[str, Any] = field(default_factory=dict)  # all of generation_config.json
    templates: dict[str, str] = field(default_factory=dict)  # by name; the default one is the tokenizer's
    tokenizer_settings: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of_release(cls, folder: Path, config: dict[str, Any]) -> "Origin":
        generation, settings = (
            read_json(folder / name) if (folder / name).is_file() else {} for name in (GENERATION, SETTINGS)
        )
        for name, content in {"config.json": config, GENERATION: generation}.items():
            stops = content.get("eos_token_id")
            require(
                all(type(each) is int for each in _listed(stops)),
                f"{folder / name} has eos_token_id={json.dumps(stops)[:60]}. Write a whole number, or a list of them.",
            )
        templates = {}
        for path in sorted(
            path for path in (folder / TEMPLATES).glob("*.jinja") if _TEMPLATE_NAME.fullmatch(path.stem)
        ):
            try:
                templates[path.stem] = path.read_text(encoding="utf-8-sig")
            except UnicodeDecodeError as error:
                raise UserError(f"{path}: byte {error.start} is not UTF-8. Save it as UTF-8.") from error
        ids = {key: value for key, value in config.items() if key.endswith("_token_id")}
        return cls(config["model_type"], ids, generation, templates, _kept(settings))

    @classmethod
    def of_checkpoint(cls, folder: Path) -> "Origin":
        if not (path := folder / ORIGIN).is_file():
            return cls()
        content = read_json(path)
        tables: list[Any] = [content.get(each.name) for each in fields(cls)[1:]]
        require(
            content.get("format_version") == FORMAT_VERSION
            and isinstance(content.get("model_type"), str)
            and all(isinstance(table, dict) for table in tables),
            f"{path} cannot be used. If a later release wrote it, upgrade moe-recipes.",
        )
        ids, generation, templates, settings = tables
        require(
            all(key.endswith("_token_id") for key in ids)
            and all(_TEMPLATE_NAME.fullmatch(name) and isinstance(text, str) for name, text in templates.items()),
            f"{path} has an invalid token id or template. If it was edited, restore it.",
        )
        return cls(content["model_type"], ids, generation, templates, _kept(settings))

    def save(self, checkpoint: Path) -> None:
        if self.model_type is not None:
            write_json(checkpoint / ORIGIN, {"format_version": FORMAT_VERSION, **asdict(self)})

    def for_another_tokenizer(self) -> "Origin":
        """Without all that names the source's tokens."""
        generation = {key: value for key, value in self.generation.items() if not _OF_TOKENS.fullmatch(key)}
        return Origin(self.model_type, generation=generation)

    def for_chats(self, tokenizer: Tokenizer, turn_ends: Collection[str]) -> "Origin":
        """One that stops at the end of the assistant's turn, which a base model's source does not name.

        A source that names one of `turn_ends` has left the others out on purpose: gpt-oss also ends its reasoning so.
        """
        stops, ends = self.stop_tokens or [tokenizer.end_of_text], {tokenizer.encode(end)[-1] for end in turn_ends}
        if not ends or ends.intersection(stops):
            return self
        generation = self._generation(tokenizer.end_of_text) | {"eos_token_id": [*stops, *sorted(ends)]}
        return replace(self, generation=generation)

    @property
    def stop_tokens(self) -> list[int]:
        """At which transformers' `generate` ends."""
        given = self.generation.get("eos_token_id", self.token_ids.get("eos_token_id"))
        return [each for each in _listed(given) if isinstance(each, int)]

    def config_ids(self, end_of_text: int | None) -> dict[str, Any]:
        """For config.json. Null is written out, or transformers would take the ids of the family's own tokenizer."""
        ids = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None} | self.token_ids
        return ids | ({"eos_token_id": end_of_text} if ids["eos_token_id"] is None else {})

    def export(self, folder: Path, end_of_text: int | None) -> None:
        """Into a folder that has the tokenizer already, if there is one."""
        if (folder / SETTINGS).is_file():
            write_json(folder / SETTINGS, settings := read_json(folder / SETTINGS) | self.tokenizer_settings)
            if self.templates and isinstance(default := settings.get("chat_template"), str):
                # Beside any template in a file, transformers ignores the one in the settings.
                (folder / "chat_template.jinja").write_text(default, encoding="utf-8")
        write_json(folder / GENERATION, self._generation(end_of_text))
        for name, text in self.templates.items():
            (folder / TEMPLATES).mkdir(exist_ok=True)
            (folder / TEMPLATES / f"{name}.jinja").write_text(text, encoding="utf-8")

    def _generation(self, end_of_text: int | None) -> dict[str, Any]:
        ids = {key: value for key, value in self.config_ids(end_of_text).items() if value is not None}
        return self.generation if "eos_token_id" in self.generation else ids | self.generation


def _listed(ids: Any) -> list[Any]:
    return [] if ids is None else ids if isinstance(ids, list) else [ids]


def _kept(settings: dict[str, Any]) -> dict[str, Any]:
    """Not `add_bos_token` and its like, which would make transformers rewrite the definition."""
    return {
        key: value
        for key, value in settings.items()
        if _OF_TOKENIZER.fullmatch(key) and value is not None and not key.startswith(("add_", "split_"))
    }
