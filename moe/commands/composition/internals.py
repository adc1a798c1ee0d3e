"""Every use of Hydra's private API. pyproject.toml bounds Hydra's version for the sake of this file.

`hydra.main` offers no way to choose the config loader, so `App` puts the same parts together around ours.
"""

import argparse
import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast
from unittest import mock

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository, IConfigRepository
from hydra._internal.core_plugins.basic_sweeper import BasicSweeperConf
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.default_element import ResultDefault
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import MissingConfigException
from hydra.main import _get_rerun_conf
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from moe.commands.composition.errors import explained_composition
from moe.commands.composition.files import ROOT, Folder
from moe.commands.composition.layers import Layer, check_keys, layers_over_the_recipe
from moe.commands.composition.overrides import with_names_quoted
from moe.errors import require

Task = Callable[[DictConfig], Any]


class _Repository(ConfigRepository):
    def initialize_sources(self, config_search_path: ConfigSearchPath) -> None:
        """We read the folders ourselves, and a user's file hides ours of the same name."""
        super().initialize_sources(config_search_path)
        sources = [
            Folder(each.provider, each.full_path()) if each.scheme() == "file" else each for each in self.sources
        ]
        self.sources = sorted(sources, key=lambda each: not isinstance(each, Folder) or each.provider == "main")


class Loader(ConfigLoaderImpl):
    """Hydra composes every config through this: a run's, each job's of a sweep, and those that its flags print."""

    def __init__(self, search_path: ConfigSearchPath) -> None:
        super().__init__(search_path)
        self.repository = _Repository(search_path)
        self._typed_groups: set[str] = set()

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
        implied: Sequence[str] = (),
    ) -> DictConfig:
        """`implied` are overrides that do not count as typed."""
        with explained_composition():
            self._typed_groups = {
                each.get_key_element().lstrip("+")
                for each in OverridesParser.create().parse_overrides(overrides)
                if isinstance(each.value(), str | list)
            }
            try:
                config = super().load_configuration(
                    config_name, [*implied, *overrides], run_mode, from_shell, validate_sweep_overrides
                )
            except MissingConfigException as error:  # Hydra lists no options for an entry of a list
                if group := str(error.missing_cfg_file).rpartition("/")[0]:
                    error.options = error.options or self.get_group_options(group)
                raise
            params = config.hydra.sweeper.get("params") or {}
            for key, value in cast(dict[str, Any], OmegaConf.to_container(OmegaConf.create(params))).items():
                if isinstance(value, str):
                    params[key] = with_names_quoted(f"{key}={value}", in_sweep=True).partition("=")[2]
            return config

    def _compose_config_from_defaults_list(self, defaults: list[ResultDefault], repo: IConfigRepository) -> DictConfig:
        """Hydra applies the typed keys to what this returns."""
        layers = [self._layer(each, repo) for each in defaults if not str(each.config_path).startswith("hydra/")]
        for layer in layers:
            check_keys(layer)
        config = super()._compose_config_from_defaults_list(defaults, repo)
        config.merge_with(*layers_over_the_recipe(layers, self._typed_groups))
        return config

    def _layer(self, default: ResultDefault, repo: IConfigRepository) -> Layer:
        loaded = self._load_single_config(default, repo)
        content = cast(dict[str, Any], OmegaConf.to_container(loaded.config))
        return Layer(str(default.config_path).partition("/")[0], loaded.path, content, "/" in (default.parent or ""))


class App:
    """Hydra, as the flags in `options` set it up."""

    def __init__(self, options: argparse.Namespace) -> None:
        version.setbase("1.3")
        search_path = create_config_search_path(str(Path(options.config_path or ROOT / "conf").resolve()))
        if options.config_dir is not None:
            folder = Path(options.config_dir).expanduser().resolve()
            require(folder.is_dir(), f"--config-dir {folder} is no folder. Name the one that holds your recipe/.")
            search_path.prepend("command-line", f"file://{folder}", anchor="schema")
        self.options, self.loader = options, Loader(search_path)
        self._name = options.config_name or "config"
        self._hydra = Hydra("train", self.loader)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Meanwhile `compose_again` and Hydra's plug-ins find it."""
        GlobalHydra.instance().initialize(self._hydra)
        try:
            yield
        finally:
            GlobalHydra.instance().clear()

    def compose(self, overrides: Sequence[str], mode: RunMode = RunMode.RUN) -> DictConfig:
        """With its `hydra` section. As a MULTIRUN it leaves out the overrides that sweep."""
        return self.loader.load_configuration(self._name, [*overrides], mode)

    def run(self, task: Task, overrides: Sequence[str], mode: RunMode) -> None:
        if self.options.experimental_rerun is not None:
            task(_get_rerun_conf(self.options.experimental_rerun, [*overrides]))
        else:
            start = self._hydra.multirun if mode == RunMode.MULTIRUN else self._hydra.run
            start(self._name, task, [*overrides, f"hydra.mode={mode.name}"])

    def answer_flag(self) -> bool:
        """Whether one of Hydra's flags asked for something to be printed in place of a run. `--cfg job` is ours."""
        options = self.options
        if options.help or options.hydra_help:
            (self._hydra.app_help if options.help else self._hydra.hydra_help)(self._name, flag_parser(), options)
        elif options.cfg in ("hydra", "all"):
            self._hydra.show_cfg(self._name, options.overrides, options.cfg, options.package, options.resolve)
        elif options.shell_completion:
            with _any_help_allowed():  # it builds the parser again
                self._hydra.shell_completion(self._name, options.overrides)
        elif options.info:
            self._hydra.show_info(options.info, self._name, options.overrides)
        else:
            return False
        return True


def flag_parser() -> argparse.ArgumentParser:
    with _any_help_allowed():
        return get_args_parser()


def _any_help_allowed() -> contextlib.AbstractContextManager[Any]:
    """From Python 3.14 argparse insists that a flag's help is a string, and one of Hydra's is not."""
    return mock.patch.object(argparse.ArgumentParser, "_check_help", create=True)


def compose_again(overrides: Sequence[str], implied: Sequence[str]) -> DictConfig:
    loader = cast(Loader, GlobalHydra.instance().config_loader())
    return loader.load_configuration("config", [*overrides], RunMode.RUN, implied=implied)


def keys_of_group(group: str) -> set[str]:
    """Those of its own section that any of its options sets."""
    loader, keys = cast(Loader, GlobalHydra.instance().config_loader()), set[str]()
    for option in loader.get_group_options(group):
        if loaded := loader.repository.load_config(f"{group}/{option}"):
            content = cast(dict[str, Any], OmegaConf.to_container(loaded.config))
            section = content.get(group, {}) if loaded.header["package"] == "_global_" else content
            keys |= {f"{group}.{name}" for name in section}
    return keys


def sweeps_a_grid(config: DictConfig) -> bool:
    """Other sweepers, such as Optuna's, draw some of the combinations."""
    return bool(config.hydra.sweeper._target_ == BasicSweeperConf._target_)
