"""The config in a manifest or a run.json: checking it against the schema, and comparing it with another."""

import copy
from collections.abc import Iterator
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

from moe.config.schema import Config
from moe.config.stored import dotted_keys
from moe.errors import UserError

# What changes how a run is recorded and not what it computes. A group stands for all its keys.
BOOKKEEPING = (
    "resume",
    "logger",
    "hydra",
    "debug",
    "parallel.timeout",
    "trainer.log_every",
    "trainer.val_every",
    "trainer.checkpoint",
    "trainer.checkpoint_every",
    "trainer.keep_checkpoints",
    "trainer.keep_best",
    "trainer.peak_tflops",
)
# These may be `auto`, and are stored as the machine of the time resolved them.
AUTOMATIC = (
    "backend.name",
    "backend.attention",
    "backend.permute_fusion",
    "parallel.dispatcher",
    "parallel.keep_unsharded",
    "parallel.max_load",
    "trainer.accelerator",
    "trainer.precision",
    "trainer.grad_precision",
    "trainer.cuda_graph",
)


def is_among(key: str, names: tuple[str, ...] | set[str]) -> bool:
    """Whether `names` has the key, or a group that holds it."""
    return any(key == name or key.startswith(f"{name}.") for name in names)


def with_keys(config: dict[str, Any], automatic: dict[str, Any]) -> dict[str, Any]:
    """A copy, with those of the `AUTOMATIC` keys set that `automatic` has."""
    config = copy.deepcopy(config)
    for key in automatic.keys() & AUTOMATIC:
        group, name = key.split(".")
        config[group][name] = automatic[key]
    return config


def check_config(config: Any, file: Path) -> None:
    for problem in _problems(config, Config, "config"):
        raise UserError(
            f"{file} cannot be used: {problem}. If a later release wrote it, upgrade moe-recipes. If it was edited, "
            "restore it."
        )


def _problems(value: Any, kind: Any, key: str) -> Iterator[str]:
    if not has_type(value, kind):
        yield f"{key} cannot be {str(value)[:60]}"
    elif is_dataclass(kind):
        known = {field.name: field for field in fields(kind)}
        yield from (f"{key}.{name} is no key that this release knows" for name in value if name not in known)
        for name, field in known.items():
            if name in value:
                yield from _problems(value[name], field.type, f"{key}.{name}")
            elif field.default is MISSING and field.default_factory is MISSING:
                yield f"{key}.{name} is missing"


def has_type(value: Any, kind: Any) -> bool:
    """Of a value from JSON, in which a dataclass is an object."""
    origin, inner = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return any(has_type(value, each) for each in inner)
    if origin in (list, dict):
        entries = value.values() if isinstance(value, dict) else value
        return isinstance(value, origin) and all(has_type(each, inner[-1]) for each in entries)
    return kind is Any or isinstance(value, dict if is_dataclass(kind) else (int, float) if kind is float else kind)


def differences(then: dict[str, Any], now: dict[str, Any], owner: str) -> dict[str, str]:
    """Each key in which two configs differ, with the words for it. `owner` is what holds `then`."""
    then, now = dotted_keys(then), dotted_keys(now)
    differing = (key for key in now | then if now.get(key) != then.get(key))
    return {key: f"{key}={show(now.get(key))} ({owner} has {show(then.get(key))})" for key in differing}


def show(value: Any) -> str:
    """As it is typed in an override."""
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
