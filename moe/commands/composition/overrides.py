"""Overrides as they are typed: keeping names as text, and finding a sweep's jobs."""

import itertools
import math
import os
import re
from collections.abc import Sequence

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString, RangeSweep
from hydra.errors import HydraException

from moe.commands.composition.keys import SECTIONS, TEXT_KEYS, outside_mix
from moe.config.limits import MOST_JOBS
from moe.errors import require

_PATH_KEYS = ("data.path", "data.val_path", "data.tokenizer", "resume", "init_from", "hydra.run.dir", "hydra.sweep.dir")
_UNREADABLE = object()
_GROUPS = {*SECTIONS, "recipe", "callbacks"}
# One entry of a list or a sweep: quoted, or up to the next comma or bracket.
_ENTRY = re.compile(r"""\s*'(?:\\.|[^'\\])*'|\s*"(?:\\.|[^"\\])*"|(?:\\.|\$\{.*?\}+|[^,\[\]()])+""")


def with_names_quoted(override: str, in_sweep: bool = False) -> str:
    """Quotes a name that Hydra would read as a number, or refuse for its accents or brackets. Expands a path's `~`."""
    typed_key, equals, value = override.partition("=")
    key = outside_mix(typed_key.lstrip("+"))
    if not equals or key not in TEXT_KEYS | _GROUPS or value.startswith(("range(", "{")):
        return override
    if key in _PATH_KEYS:
        value = os.path.expanduser(value)  # noqa: PTH111 - a Path would also normalise a glob or a Hub id
    if in_sweep and (choice := re.fullmatch(r"choice\((.*)\)", value)):
        value = choice[1]  # the same sweep; the function would drop the quotes

    def quote_entry(match: re.Match[str]) -> str:
        entry = match[0].strip()
        read = _read(entry)
        # A key turns a whole number back into the same digits, but a group takes only text.
        survives = isinstance(read, str | None) or (key in TEXT_KEYS and type(read) is int and str(read) == entry)
        return match[0] if survives or value.startswith("(", match.end()) else quoted(entry)

    by_entry = _ENTRY.sub(quote_entry, value)
    # Outside a sweep, the commas in a name that Hydra cannot read are part of it.
    is_one_name = not value.startswith(("[", "'", '"')) and _read(by_entry if in_sweep else value) is _UNREADABLE
    return f"{typed_key}={quoted(value) if is_one_name else by_entry}"


def _read(value: str) -> object:
    try:
        return OverridesParser.create().parse_overrides([f"key={value}"])[0].value()
    except HydraException:
        return _UNREADABLE


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def sweep_axes(overrides: Sequence[str], loader: ConfigLoader) -> dict[str, list[str]]:
    """Each key's values, whose product is the jobs of Hydra's basic sweeper. Refuses too many before making them."""
    parsed = {each.get_key_element(): each for each in OverridesParser.create(loader).parse_overrides([*overrides])}
    swept = {key: each for key, each in parsed.items() if each.is_sweep_override()}
    require(
        math.prod(max(1, _count(each)) for each in swept.values()) <= MOST_JOBS,
        f"{' '.join(str(each.input_line) for each in swept.values())} makes more than {MOST_JOBS:,} jobs, which is "
        "the limit of one sweep. Split it into several.",
    )
    axes = {
        key: list(each.sweep_string_iterator()) if key in swept else [each.get_value_element_as_str()]
        for key, each in parsed.items()
    }
    for key, each in swept.items():
        require(axes[key], f"{each.input_line} has no values, so the sweep has no jobs. Give it at least one.")
    return axes


def _count(override: Override) -> int:
    sweep = override.value()
    if not isinstance(sweep, RangeSweep):
        return len(list(override.sweep_iterator()))
    require(sweep.step, f"{override.input_line} has a step of 0. Write range(START,STOP,STEP) with another.")
    return sum(1 for _ in itertools.islice(sweep.range(), MOST_JOBS + 1))
