"""Hydra's and OmegaConf's errors, as messages that name the key and the remedy."""

import contextlib
import difflib
import re
from collections.abc import Iterator

from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from moe.commands.composition.keys import SECTIONS, TYPES
from moe.errors import UserError

# A plug-in registers a name, and adds no option to the group.
_FOR_A_PLUGIN = {
    "backend": "backend.name={}",
    "balance": "+balance.losses.{0}=COEFF or balance.bias_rule={0}",
    "callbacks": "+callbacks.{}._target_=MODULE.CLASS",
    "optim": "optim.name={}",
    "router": "router.score={}",
    "topk": "topk.selection={}",
}
_EXAMPLES = {
    "balance.losses": "+balance.losses.NAME=0.01",
    "balance.schedule": "+balance.schedule.bias_rate=[[900,1],[901,0]]",
    "callbacks": "+callbacks.NAME._target_=MODULE.CLASS",
    "optim.lr_scale": "+optim.lr_scale.router=0.1",
}


@contextlib.contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(_explain(error)) from error


@contextlib.contextmanager
def explained_composition() -> Iterator[None]:
    """While it composes, Hydra also raises Python's own errors for a user's mistakes."""
    try:
        with explained():
            yield
    except OverflowError as error:
        raise UserError("A whole number in the config has hundreds of digits. Lower it.") from error
    except RecursionError:
        raise UserError(
            "A recipe or an option includes itself, or is nested too deeply. A file of yours hides the built-in one "
            "of its name, so rename it if its `defaults` name that one."
        ) from None
    except ValueError as error:
        if str(error).startswith("Config group override must be"):
            raise UserError("A group takes an option's name, as in balance=none. `--help` lists them.") from error
        raise UserError(str(error)) from error


def _explain(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    if isinstance(error, MissingConfigException) and error.options:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        own = f"\nIf it is your own, from a plug-in, type {_FOR_A_PLUGIN[group]}." if group in _FOR_A_PLUGIN else ""
        return f"{group}={option} is unknown. Choose one of: {', '.join(error.options)}.{own.format(option)}"
    if isinstance(error, MissingConfigException):
        return first_line  # the rest is the search path
    if typed := re.match(r"Could not override '([^']+)'", first_line):
        return _not_set(typed[1])
    if isinstance(error, ConfigKeyError | ConfigAttributeError):
        return unknown_key(str(error.full_key))
    if isinstance(error, OmegaConfBaseException):
        return f"{error.full_key}: {first_line}." if error.full_key else first_line
    if isinstance(error, OverrideParseException):
        return (
            f"Cannot read the override {error.override!r}: {first_line}\n"
            "Write KEY=VALUE. A value with other than plain ASCII needs two pairs of quotes: \"KEY='é (1)'\"."
        )
    if isinstance(cause := error.__cause__, OmegaConfBaseException):
        return f"{first_line}: {_explain(cause)}".removeprefix(": ")
    return "\n".join(str(error).strip().splitlines()[:4])


def _not_set(key: str) -> str:
    if key.startswith("callbacks."):
        return f"{key} is not set yet. Choose that callback with callbacks=NAME, or add the key with a plus: +{key}=..."
    if key in TYPES or key.rpartition(".")[0] in _EXAMPLES or key.startswith("data.mix."):
        return f"{key} is not set yet, so it needs a plus: +{key}=..."
    return unknown_key(key)


def unknown_key(key: str) -> str:
    guesses = [each for each in TYPES if each.endswith(f".{key}")] or difflib.get_close_matches(key, [*TYPES, "recipe"])
    hint = f" Did you mean {' or '.join(guesses)}?" if guesses else ""
    return f"{key} is not a key here.{hint} `moe train --cfg job` lists the keys."


def wrong_shape(key: str, value: object) -> str:
    """For one value where several belong, or the reverse."""
    if key in _EXAMPLES:
        return f"{key}={value} must be names with a value each, as in {_EXAMPLES[key]}."
    form = "a list of plain values, as in [a,b]" if key not in SECTIONS else f"set key by key, as in {key}.KEY=VALUE"
    return f"{key}={value} must be {form}."
