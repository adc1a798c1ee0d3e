"""From a command line to a checked `Config`, through Hydra."""

import argparse
import logging
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from yaml import YAMLError

from moe.commands.hydra_errors import explained
from moe.commands.init_from import adopt_architecture
from moe.config.schema import Config
from moe.errors import require
from moe.plugins import load_plugins
from moe.runs.paths import checkpoints_in
from moe.training.launch.environment import launched_ranks

log = logging.getLogger(__name__)

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries conf/ and recipes/ inside the package; a checkout has them beside it.
ROOT = _PACKAGE / "_data" if (_PACKAGE / "_data").is_dir() else _PACKAGE.parent
_PATH_KEYS = ("data.path", "data.tokenizer", "resume", "init_from", "hydra.run.dir", "hydra.sweep.dir")


def run_hydra(task: Callable[[DictConfig], Any], arguments: Sequence[str]) -> None:
    """Calls `task` once, or for each job of a sweep."""
    _register()
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors, where it would print them and exit
    # Its parser refuses a flag between two overrides.
    overrides_first = sorted(arguments, key=lambda argument: argument.startswith("-") or not {"=", "~"} & set(argument))
    sys.argv = [sys.argv[0], *map(_with_readable_path, overrides_first)]
    with explained():
        hydra.main(config_path=str(ROOT / "conf"), config_name="config", version_base="1.3")(task)()


def compose(arguments: Sequence[str] = ()) -> Config:
    """Of overrides, and `--config-dir`."""
    _register()
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd", type=Path)
    options, rest = parser.parse_known_args(arguments)
    overrides = [_with_readable_path(argument) for argument in rest]
    if options.config_dir:
        overrides.append(f"hydra.searchpath=['{options.config_dir.resolve()}']")
    with explained(), hydra.initialize_config_dir(str(ROOT / "conf"), version_base="1.3"):
        return to_config(hydra.compose("config", overrides), overrides)


def to_config(composed: DictConfig, overrides: Sequence[str]) -> Config:
    """Checks every key and type against the schema, and builds it, which checks the values."""
    with explained():
        plain = _typed(composed)
        _let_typed_groups_win(plain, overrides)
        _adopt_launched_ranks(plain["trainer"])
        load_plugins(plain["plugins"])
        if plain["init_from"] is not None:
            adopt_architecture(plain, overrides, lambda others: _typed(hydra.compose("config", others)))
        return cast(Config, OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Config), plain)))


def _typed(composed: DictConfig) -> Any:
    given = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    return OmegaConf.to_container(OmegaConf.merge(OmegaConf.structured(Config), given), throw_on_missing=True)


def _let_typed_groups_win(config: dict[str, Any], overrides: Sequence[str]) -> None:
    """Hydra lays a recipe over the groups, so that `balance=none` alone would leave a recipe's aux loss on."""
    typed = {key.lstrip("+"): value for key, _, value in (override.partition("=") for override in overrides)}
    wanted: dict[tuple[str, str], tuple[str, Any]] = {}  # (section, name) -> the typed group, and its value
    for group in ("model", "parallel", "moe", "router", "topk", "balance"):  # the last three win over a family's
        option = ROOT / "conf" / group / f"{typed.get(group)}.yaml"
        content: Any = OmegaConf.load(option) if option.is_file() else {}
        for section, values in content.items() if group == "moe" else [(group, content)]:
            if section != "defaults":
                wanted |= {(section, name): (group, value) for name, value in values.items() if value is not None}
    for (section, name), (group, value) in wanted.items():
        if config[section][name] != value and f"{section}.{name}" not in typed:
            log.info(f"{group}={typed[group]} sets {section}.{name}={value}, in place of {config[section][name]}.")
            config[section][name] = value


def _adopt_launched_ranks(trainer: dict[str, Any]) -> None:
    for name, launched in zip(("devices", "num_nodes"), launched_ranks() or (), strict=False):
        require(
            trainer[name] in (1, launched),
            f"trainer.{name}={trainer[name]}, but the launcher has {launched}. Start one process per device.",
        )
        trainer[name] = launched


def _with_readable_path(argument: str) -> str:
    """Expands `~`, and quotes a path whose accents or brackets Hydra's grammar would refuse."""
    key, _, value = argument.partition("=")
    if key not in _PATH_KEYS or value.startswith(("[", "'", '"')):
        return argument
    value = os.path.expanduser(value)  # noqa: PTH111 - a Path would also normalise a glob or a Hub id
    try:
        OverridesParser.create().parse_overrides([f"{key}={value}"])
    except HydraException:
        value = "'" + value.replace("'", "\\'") + "'"
    return f"{key}={value}"


def _register() -> None:
    # A group takes its folder's name, and ours is `recipe` while the folder is recipes/.
    for file in (ROOT / "recipes").glob("*.yaml"):
        try:
            ConfigStore.instance().store(file.stem, OmegaConf.load(file), group="recipe", package="_global_")
        except YAMLError as error:
            log.warning(f"recipe={file.stem} is left out, since it is not valid YAML: {error}")
    OmegaConf.register_new_resolver("moe.run_folder", _run_folder, replace=True)


def _run_folder(resume: Any, fresh: str) -> str:
    """A run resumed by its folder goes on there."""
    found = [] if resume is None else checkpoints_in(Path(str(resume)).expanduser())
    return str(found[0].parent.parent) if found else fresh
