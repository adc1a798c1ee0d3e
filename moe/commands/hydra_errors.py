"""Hydra's and OmegaConf's errors, as messages that name the key and the remedy."""

import contextlib
import difflib
import re
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any

from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, MissingMandatoryValue, OmegaConfBaseException
from yaml import YAMLError

from moe.config.schema import Config
from moe.errors import UserError


@contextlib.contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise UserError(_explain(error)) from error
    except ValueError as error:
        if str(error).startswith("Config group override must be"):
            raise UserError("A group takes an option's name, as in balance=none. `--help` lists them.") from error
        raise


def _explain(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    if isinstance(error, MissingConfigException) and error.options:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        return f"{group}={option} is unknown. Choose one of: {', '.join(error.options)}."
    if (typed := re.match(r"Could not override '([^']+)'", first_line)) and typed[1] not in _keys(Config):
        return _unknown_key(typed[1])
    if isinstance(error, ConfigKeyError | ConfigAttributeError):
        return _unknown_key(str(error.full_key))
    if isinstance(error, MissingMandatoryValue):
        return f"{error.full_key} needs a value here. Add {error.full_key}=... to the command."
    if isinstance(error, OmegaConfBaseException):
        return f"{error.full_key}: {first_line}." if error.full_key else first_line
    if isinstance(error, OverrideParseException):
        return (
            f"Cannot read the override {error.override!r}: {first_line}\n"
            "Write KEY=VALUE. A value with other than plain ASCII needs two pairs of quotes: \"KEY='é (1)'\"."
        )
    return str(error).strip()


def _unknown_key(key: str) -> str:
    if key == "recipe":
        return "The recipe's first line must be `# @package _global_`."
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
