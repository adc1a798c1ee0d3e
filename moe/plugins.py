"""Importing the plug-ins that a user names. Nothing that is stored ever reaches this."""

import argparse
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path

from moe.errors import UserError, require

_files: dict[str, Path] = {}  # by the name of the module that each became


def add_plugin_flag(parser: argparse.ArgumentParser) -> None:
    """For a command that opens a model and takes no overrides."""
    purpose = "a plug-in that registers a part which the model was trained with; may be repeated"
    parser.add_argument("--plugin", action="append", default=[], metavar="FILE_OR_MODULE", help=purpose)


def load_plugins(plugins: Iterable[str]) -> None:
    """Each is a Python file or a module's name. A file becomes the module of its name, so a `_target_` can find it."""
    for plugin in plugins:
        try:
            if plugin.endswith(".py") or "/" in plugin:
                _import_file(Path(plugin).expanduser())
            else:
                importlib.import_module(plugin)
        except Exception as error:  # foreign code: any error can come out
            raise UserError(f"The plug-in {plugin} does not load: {_describe(error)}") from error


def _import_file(path: Path) -> None:
    name, file = path.stem, path.resolve()
    if _files.get(name) == file:
        return
    require(file.is_file() and path.suffix == ".py", "there is no such Python file. Name a .py file, or a module.")
    require("." not in name, "a module's name can have no dot. Rename the file.")
    if name not in _files and (found := importlib.util.find_spec(name)) and found.origin:
        require(Path(found.origin).resolve() == file, f"it would hide the module {name}. Rename the file.")
        if name in sys.modules:  # another plug-in has imported it
            return
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    _files[name] = file


def _describe(error: Exception) -> str:
    """With the last line of the user's code that ran."""
    if isinstance(error, UserError):
        return str(error)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"
