"""From what Hydra has composed to a checked `Config`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args, get_origin

from omegaconf import MISSING, DictConfig, OmegaConf

from moe.commands.composition.errors import explained_composition, wrong_shape
from moe.commands.composition.init_from import adopt_architecture
from moe.commands.composition.internals import compose_again
from moe.commands.composition.keys import NAME_LISTS, SECTIONS, TYPES
from moe.commands.composition.resuming import adopt_stored_run
from moe.commands.composition.tuning import give_way, with_any_layout, with_any_pipeline
from moe.config.schema import Config
from moe.config.stored import dotted_keys
from moe.config.trainer import TrainerConfig
from moe.errors import require
from moe.plugins import load_plugins
from moe.training.launch.environment import launched_ranks


def to_config(
    composed: DictConfig, overrides: Sequence[str], own_run: Path | None = None, *, any_layout: bool = False
) -> Config:
    """Checks every key and type against the schema, and builds it, which checks the values.

    `own_run` is the run's folder, if the command carries on what is there: in a sweep, or with `resume=auto`.
    `any_layout` is for a command that will choose the layout itself.
    """
    values = to_values(composed)
    give_way(values, overrides)
    has_architecture = adopt_stored_run(values, overrides, own_run)
    for key, value in dotted_keys(values).items():
        require(value != MISSING, f"{key} needs a value here. Add {key}=... to the command.")
    _count_ranks(values["trainer"])
    load_plugins(values["plugins"])
    if values["init_from"] is not None and not has_architecture:
        adopt_architecture(values, overrides, lambda family: to_values(compose_again(overrides, [f"moe={family}"])))
    return with_any_layout(_build, values) if any_layout else with_any_pipeline(_build, values, overrides)


def _build(values: dict[str, Any]) -> Config:
    return Config(**{key: TYPES[key](**value) if key in SECTIONS else value for key, value in values.items()})


def to_values(composed: DictConfig) -> dict[str, Any]:
    """Every key of the schema, with its type, as plain data.

    Interpolations are resolved here, once. The result never returns to OmegaConf, which would resolve any `${...}` in
    an escaped name or in a stored file's text.
    """
    given: Any = OmegaConf.to_container(composed)
    given.pop("hydra", None)
    for key in TYPES:
        _fit_shape(given, key)
    automatic = given.get("trainer", {}).get("devices") == "auto"
    if automatic:
        given["trainer"]["devices"] = 1  # the schema has a number there
    with explained_composition():
        values: Any = OmegaConf.to_container(OmegaConf.merge(OmegaConf.structured(Config), given), resolve=True)
    if automatic:
        values["trainer"]["devices"] = "auto"
    return values


def _fit_shape(given: dict[str, Any], key: str) -> None:
    """Makes a list of a lone name. OmegaConf names no key for a wrong container, and lets a nested one through."""
    section, _, name = key.rpartition(".")
    parent = given.get(section, {}) if section else given
    container = dict if key in SECTIONS else get_origin(TYPES[key])
    if container not in (list, dict) or name not in parent:
        return
    if key in NAME_LISTS and not isinstance(parent[name], list | dict):
        parent[name] = [] if parent[name] is None else [parent[name]]
    value = parent[name]
    if key not in SECTIONS and isinstance(value, str) and value.startswith("${"):
        return
    require(isinstance(value, container), wrong_shape(key, value))
    if key not in SECTIONS and Any not in get_args(TYPES[key]):
        entries = value.values() if container is dict else value
        require(not any(isinstance(each, list | dict | None) for each in entries), wrong_shape(key, value))


def _count_ranks(trainer: dict[str, Any]) -> None:
    """The launcher's numbers, if torchrun or Slurm started us."""
    for name, launched in zip(("devices", "num_nodes"), launched_ranks() or (), strict=False):
        require(
            trainer[name] in (1, "auto", launched),
            f"trainer.{name}={trainer[name]}, but the launcher has {launched}. Start one process per device.",
        )
        trainer[name] = launched
    if trainer["devices"] == "auto":
        from moe.training.launch.devices import count_devices  # late, so that other configs do not wait for torch

        trainer["devices"] = 1  # until the rest is checked, and `gpu` has become `cuda`
        trainer["devices"] = count_devices(TrainerConfig(**trainer).accelerator)
