"""From a command line to a checked `Config`, through Hydra."""

import contextlib
import difflib
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, MissingMandatoryValue, OmegaConfBaseException

from moe.commands.init_from import adopt_architecture
from moe.config.errors import UserError
from moe.config.schema import Config
from moe.training.paths import checkpoints_in

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries conf/ and recipes/ inside the package; a checkout has them beside it.
ROOT = _PACKAGE / "_data" if (_PACKAGE / "_data").is_dir() else _PACKAGE.parent


def run_hydra(task: Callable[[DictConfig], Any], arguments: Sequence[str]) -> None:
    """Calls `task` once, or for each job of a sweep."""
    _register()
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors, where it would print them and exit
    sys.argv = [sys.argv[0], *_flags_first(arguments)]
    with _explained():
        hydra.main(config_path=str(ROOT / "conf"), config_name="config", version_base="1.3")(task)()


def compose(overrides: Sequence[str] = ()) -> Config:
    _register()
    with _explained(), hydra.initialize_config_dir(str(ROOT / "conf"), version_base="1.3"):
        return to_config(hydra.compose("config", list(overrides)), overrides)


def to_config(composed: DictConfig, overrides: Sequence[str]) -> Config:
    """Checks every key and type against the schema, and builds it, which checks the values."""
    with _explained():
        plain = _typed(composed)
        if plain["init_from"] is not None:
            adopt_architecture(plain, overrides, lambda others: _typed(hydra.compose("config", others)))
        return cast(Config, OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Config), plain)))


def _typed(composed: DictConfig) -> Any:
    given = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    return OmegaConf.to_container(OmegaConf.merge(OmegaConf.structured(Config), given), throw_on_missing=True)


def _register() -> None:
    # A group takes its folder's name, and ours is `recipe` while the folder is recipes/.
    for file in (ROOT / "recipes").glob("*.yaml"):
        ConfigStore.instance().store(file.stem, OmegaConf.load(file), group="recipe", package="_global_")
    OmegaConf.register_new_resolver("moe.run_folder", _run_folder, replace=True)


def _run_folder(resume: Any, fresh: str) -> str:
    """A run resumed by its folder goes on there."""
    folder = Path(str(resume)).expanduser()
    found = [] if resume is None else checkpoints_in(folder)
    return str(found[0].parent.parent) if found and found[0].parent.name == "checkpoints" else fresh


def _flags_first(arguments: Sequence[str]) -> list[str]:
    """Hydra's parser refuses `-m` between two overrides."""
    return sorted(arguments, key=lambda argument: argument not in ("-m", "--multirun"))


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(_explain(error)) from error


def _explain(error: BaseException) -> str:
    first_line = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
    if isinstance(error, MissingConfigException) and error.options:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        return f"{group}={option} is unknown. Choose one of: {', '.join(error.options)}."
    if typed := re.match(r"Could not override '([^']+)'", first_line):
        return _unknown_key(typed[1]) if typed[1] not in _keys(Config) else f"{error}"
    if isinstance(error, ConfigKeyError | ConfigAttributeError):
        return _unknown_key(str(error.full_key))
    if isinstance(error, MissingMandatoryValue):
        return f"{error.full_key} needs a value here. Add {error.full_key}=... to the command."
    if isinstance(error, OmegaConfBaseException):
        return f"{error.full_key}: {first_line}." if error.full_key else first_line
    if type(error).__name__ == "OverrideParseException":
        return (
            f"Cannot read the override {getattr(error, 'override', '')!r}: {first_line}\n"
            "Write KEY=VALUE. A value with other than plain ASCII needs two pairs of quotes: \"data.path='é (1).txt'\"."
        )
    return str(error).strip()


def _unknown_key(key: str) -> str:
    known = _keys(Config)
    guesses = [each for each in known if each.endswith(f".{key}")] or difflib.get_close_matches(key, [*known, "recipe"])
    hint = f" Did you mean {' or '.join(guesses)}?" if guesses else ""
    return f"{key} is not a key here.{hint} `moe train --cfg job` lists the keys."


def _keys(schema: Any, prefix: str = "") -> list[str]:
    keys = []
    for field in fields(schema):
        keys.append(prefix + field.name)
        if is_dataclass(field.type):
            keys += _keys(field.type, f"{prefix}{field.name}.")
    return keys
