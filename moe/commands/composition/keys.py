"""The schema's keys, as an override names them."""

import re
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any

from moe.config.schema import Config


def _walk(schema: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for field in fields(schema):
        yield prefix + field.name, field.type
        if is_dataclass(field.type):
            yield from _walk(field.type, f"{prefix}{field.name}.")


TYPES = dict(_walk(Config))
SECTIONS = {key for key, kind in TYPES.items() if is_dataclass(kind)}
NAME_LISTS = {key for key, kind in TYPES.items() if kind == list[str]}

# These hold a name or several, which YAML and Hydra must not read as numbers: the folder 2025.10 is not 2025.1.
TEXT_KEYS = (
    {key for key, kind in TYPES.items() if kind in (str, str | None)} - {"backend.permute_fusion"}  # it takes booleans
    | NAME_LISTS
    | {
        "data.path",
        "data.val_path",
        "logger.name",
        "hydra.run.dir",
        "hydra.sweep.dir",
        "hydra.sweep.subdir",
        "hydra.job.name",
    }
)


def outside_mix(key: str) -> str:
    """A source's key is read like the same key of `data`: data.mix.web.path -> data.path."""
    return re.sub(r"^data\.mix\.[^.]+\.", "data.", key)
