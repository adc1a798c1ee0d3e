"""From a command line to a checked `Config`, through Hydra. The parts are in composition/."""

import argparse
import contextlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from moe.commands.composition.checking import to_config
from moe.commands.composition.errors import explained
from moe.commands.composition.files import ROOT
from moe.commands.composition.internals import App, Task, flag_parser, sweeps_a_grid
from moe.commands.composition.overrides import sweep_axes, with_names_quoted
from moe.commands.composition.printing import print_config, print_remark
from moe.commands.composition.resuming import own_run
from moe.config.schema import Config
from moe.errors import require
from moe.runs.files import drop_link
from moe.runs.paths import checkpoints_in, run_named_by

__all__ = ["ROOT", "compose", "run_hydra", "to_config"]


def run_hydra(task: Task, arguments: Sequence[str]) -> None:
    """Calls `task` once, or for each job of a sweep, unless a flag asks for something to be printed."""
    options = flag_parser().parse_intermixed_args(arguments)
    require(options.cfg or options.help or not options.resolve, "--resolve needs --cfg, as in --cfg all --resolve.")
    with _opened(options) as app:
        if app.answer_flag():
            return
        overrides = options.overrides
        common = app.compose(overrides, RunMode.MULTIRUN)
        is_sweep = options.multirun or common.hydra.mode == RunMode.MULTIRUN
        if is_sweep and sweeps_a_grid(common):
            params = [f"{key}={values}" for key, values in (common.hydra.sweeper.params or {}).items()]
            axes = sweep_axes([*params, *overrides], app.loader)
            if options.cfg:
                overrides = _first_job(axes)
        if options.cfg:
            print_config(_compose_lone(app, overrides), overrides, options.package)
        else:
            if is_sweep:
                drop_link(Path(common.hydra.sweep.dir, "multirun.yaml"))  # Hydra writes it
            app.run(task, overrides, RunMode.MULTIRUN if is_sweep else RunMode.RUN)


def compose(arguments: Sequence[str] = (), *, any_layout: bool = False) -> Config:
    """Of overrides, and `--config-dir`."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd")
    options, overrides = parser.parse_known_args(arguments, flag_parser().parse_args([]))
    options.overrides = overrides
    with _opened(options) as app:
        composed = _compose_lone(app, options.overrides)
        return to_config(composed, options.overrides, own_run(composed), any_layout=any_layout)


@contextlib.contextmanager
def _opened(options: argparse.Namespace) -> Iterator[App]:
    OmegaConf.register_new_resolver("moe.run_folder", _run_folder, replace=True)
    app = App(options)
    with explained(), app.active():
        options.overrides = [with_names_quoted(each, options.multirun) for each in options.overrides]
        yield app


def _compose_lone(app: App, overrides: Sequence[str]) -> DictConfig:
    composed = app.compose(overrides)
    HydraConfig.instance().set_config(composed)  # for a recipe's ${hydra:...}
    return composed


def _first_job(axes: dict[str, list[str]]) -> list[str]:
    swept = " ".join(f"{key}={','.join(values)}" for key, values in axes.items() if len(values) > 1)
    if swept:
        jobs = math.prod(map(len, axes.values()))
        print_remark(f"The first of {jobs} jobs over {swept}. Type one value for each to see another.")
    return [f"{key}={values[0]}" for key, values in axes.items()]


def _run_folder(resume: Any, fresh: str) -> str:
    """A run resumed by its folder goes on there."""
    run = None if resume in (None, "auto") else run_named_by(Path(str(resume)).expanduser())
    return str(run) if run is not None and checkpoints_in(run) else fresh
