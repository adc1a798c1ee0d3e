"""The errors that commands print as plain messages, and the checks that raise them."""

import math
import traceback
from collections.abc import Collection


class UserError(ValueError):
    """Names the key or file, the value and the remedy. Commands print it without a traceback."""

    def __str__(self) -> str:
        return escaped(super().__str__())


class RankFailed(Exception):
    """Another process ended with an error, or was killed. The message has its traceback; ours would add nothing."""

    def __str__(self) -> str:
        return escaped(super().__str__())


def escaped(text: str) -> str:
    """For a terminal, which control characters in a file's name would steer. Lines stay lines."""
    return "".join(each if each.isprintable() or each in "\n\t" else repr(each)[1:-1] for each in text)


def describe_error(error: Exception) -> str:
    """The message of an error that explains itself, and the traceback of any other."""
    plain = isinstance(error, UserError | RankFailed | OSError)
    return escaped(str(error) if plain else "".join(traceback.format_exception(error)))


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def require_choice(key: str, value: str, choices: Collection[str]) -> None:
    require(value in choices, f"{key}={value} is unknown. Choose one of: {', '.join(choices)}.")


def require_positive(group: str, config: object, *names: str) -> None:
    """Each named field of `config` is above 0 and finite, or None."""
    for name in names:
        value = getattr(config, name)
        require(value is None or 0 < value < math.inf, f"{group}.{name}={value} must be a finite number above 0.")


def require_non_negative(group: str, config: object, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        require(0 <= value < math.inf, f"{group}.{name}={value} must be a finite number, 0 or more.")
