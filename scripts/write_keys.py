"""Writes docs/keys.md: python scripts/write_keys.py

The schema gives the keys and their types, the default run's config their values, and the comments in conf/ their
meanings. tests/test_docs.py fails while the page is out of date.
"""

import json
import re
import typing
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from pathlib import Path
from types import NoneType, UnionType

from omegaconf import OmegaConf

from moe.commands.hydra_app import compose
from moe.config.limits import LIMITS, MOST_JOBS, MOST_SOURCES

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs/keys.md"
CONF = ROOT / "conf"
# The files whose comments explain keys, and the group that each one's keys belong to.
EXPLAINED_IN = {
    "config.yaml": "",
    "data/stdlib.yaml": "data.",
    "optim/adamw.yaml": "optim.",
    "optim/muon.yaml": "optim.",
    "trainer/default.yaml": "trainer.",
}
TYPES = {int: "integer", float: "number", bool: "boolean", str: "text", list: "list", dict: "mapping"}
TYPES[typing.Any] = "text or list"

INTRODUCTION = f"""\
# Keys

<!-- Written by `python scripts/write_keys.py`. Edit the comments in conf/, and run that again. -->

These are all the keys of the config, and [all the options](#options) of its groups. Set a key as `optim.lr=1e-3`, and
choose an option as `balance=none`. [Configuration](configuration.md) says what wins when several set one key.

A default is the value in plain `moe train`, which has `moe=glm45` and `model=tiny`. A value above a key's maximum is
refused at once. The maxima are far beyond any published model, and `moe plan` tells you whether a model within them
fits your devices. `data.mix` has at most {MOST_SOURCES:,} sources, and a sweep at most {MOST_JOBS:,} jobs. With
`model.yarn_factor`, `model.rope_theta` must be above 1.
"""


def page() -> str:
    config, explained = compose(), meanings()
    groups = {name: value for name, value in vars(config).items() if is_dataclass(value)}
    sections = [INTRODUCTION, table("The run", "", config, explained)]
    sections += [table(f"`{name}`", f"{name}.", groups[name], explained) for name in sorted(groups)]
    options = [row("Option", "Sets", "About"), "|---|---|---|", *option_rows()]
    return "\n".join([*sections, "## Options\n", "[Recipes](recipes.md) describes those of `recipe`.\n", *options, ""])


def meanings() -> dict[str, str]:
    found: dict[str, str] = {}
    for file, group in EXPLAINED_IN.items():
        section = ""
        for indent, name, comment in re.findall(r"^( *)(\w+):.*?(?: # (.*))?$", (CONF / file).read_text(), re.M):
            section = section if indent else f"{name}."
            if comment:
                found.setdefault(group + (section if indent else "") + name, comment)
    return found


def table(title: str, prefix: str, group: typing.Any, explained: dict[str, str]) -> str:
    lines = [f"## {title}\n", row("Key", "Type", "Default", "Meaning"), "|---|---|---|---|"]
    for field in fields(group):
        key, value = prefix + field.name, getattr(group, field.name)
        if is_dataclass(value):
            continue
        if key not in explained:
            raise SystemExit(
                f"{key} has no meaning. Put a comment after it in one of conf/{{{','.join(EXPLAINED_IN)}}}."
            )
        most = f", at most {LIMITS[key]:,}" if key in LIMITS else ""
        lines.append(row(f"`{key}`", type_name(field.type) + most, f"`{typed(value)}`", prose(explained[key])))
    return "\n".join([*lines, ""])


def type_name(annotation: typing.Any) -> str:
    kinds = typing.get_args(annotation) if isinstance(annotation, UnionType) else [annotation]
    return " or ".join("null" if kind is NoneType else TYPES[typing.get_origin(kind) or kind] for kind in kinds)


def option_rows() -> Iterator[str]:
    for file in sorted(CONF.glob("*/*.yaml")):
        group, text = file.parent.name, file.read_text()
        if group in ("data", "trainer") or file.stem == "adamw":  # these are the defaults above
            continue
        about = re.findall(r"^(?:name: \w+ |\w+: )?# (?!@package)(.*)", text, re.M)
        option = OmegaConf.to_container(OmegaConf.create(text))
        chosen = [each for each in option.pop("defaults", []) if isinstance(each, dict)]
        sets = [f"{name.removeprefix('/')}={value}" for each in chosen for name, value in each.items()]
        sets += overrides(option, "" if "@package _global_" in text else f"{group}.")
        yield row(f"`{group}={file.stem}`", " ".join(f"`{each}`" for each in sets), prose(" ".join(about)))


def overrides(values: dict[str, typing.Any], prefix: str) -> Iterator[str]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from overrides(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}={typed(value)}"


def typed(value: typing.Any) -> str:
    """As on a command line."""
    return json.dumps(value, separators=(",", ":")).replace('"', "")


def prose(comment: str) -> str:
    """Keys and overrides become code."""
    groups = "|".join(sorted(folder.name for folder in CONF.iterdir() if folder.is_dir()))
    code = rf"(?<![\w`.\[(])\+?(?:\w[\w.]*=\S*[^\s,;:.]|(?:{groups})\.\w[\w.]*\w)"
    return re.sub(code, lambda match: f"`{match[0]}`", comment)


def row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


if __name__ == "__main__":
    PAGE.write_text(page())
