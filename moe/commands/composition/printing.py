"""`--cfg job`: the config as run.json will have it."""

import contextlib
import io
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import yaml
from omegaconf import DictConfig

from moe.commands.composition.checking import to_config, to_values
from moe.commands.composition.errors import unknown_key
from moe.commands.composition.resuming import own_run
from moe.errors import UserError, require


def print_config(composed: DictConfig, overrides: Sequence[str], package: str | None) -> None:
    """One that would be refused is printed too, since that is how its mistake is found."""
    shown: Any = to_values(composed)
    with contextlib.redirect_stdout(io.StringIO()) as remarks:  # so that stdout is only the YAML
        try:
            shown = asdict(to_config(composed, overrides, own_run(composed)))
        except UserError as error:
            print(f"This would not run: {error}")
    print_remark(remarks.getvalue())

    if package not in (None, "_global_"):
        for name in str(package).split("."):
            require(isinstance(shown, dict) and name in shown, f"--package {unknown_key(str(package))}")
            shown = shown[name]
        print(f"# @package {package}" if isinstance(shown, dict | list) else shown)
    if isinstance(shown, dict | list):
        print(yaml.safe_dump(shown, allow_unicode=True, sort_keys=False), end="")


def print_remark(text: str) -> None:
    for line in textwrap.indent(text, "# ").splitlines():
        print(line, file=sys.stderr)
