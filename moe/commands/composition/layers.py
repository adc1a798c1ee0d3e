"""The rules that we add to the way Hydra lays one file over another."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from moe.commands.composition.errors import unknown_key
from moe.commands.composition.keys import SECTIONS, TYPES
from moe.errors import UserError, require

# A later one wins, so that a typed router, topk or balance beats a typed family's. The options of the other groups
# stay under the recipe: optim=muon must not undo its learning rate.
_OVER_THE_RECIPE = ("moe", "router", "topk", "balance", "model", "parallel")


class Layer(NamedTuple):
    """One file of the defaults list."""

    group: str
    file: str
    content: dict[str, Any]  # from the config's root, with its interpolations unresolved
    inherited: bool  # another option's defaults brought it in


def layers_over_the_recipe(layers: Sequence[Layer], typed: Collection[str]) -> list[dict[str, Any]]:
    """The typed groups' options once more: `balance=none` must turn off an aux loss whose strength a recipe sets."""
    again = [layer for group in _OVER_THE_RECIPE if group in typed for layer in layers if layer.group == group]
    return [*(_without_nulls(layer.content) for layer in again), _all_loggers(layers)]


def _without_nulls(content: dict[str, Any]) -> dict[str, Any]:
    """An option's null leaves the choice open, so parallel=ep keeps a recipe's parallel.ep=8."""
    kept = {key: value for key, value in content.items() if value is not None}
    return {key: _without_nulls(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _all_loggers(layers: Sequence[Layer]) -> dict[str, Any]:
    """Each option of logger=[csv,wandb] sets logger.name, which would leave only the last."""
    options = [layer for layer in layers if layer.group == "logger"]
    if sum(not layer.inherited for layer in options) < 2:
        return {}
    names = (layer.content.get("logger", {}).get("name") for layer in options)
    return {"logger": {"name": [name for name in names if name]}}


def check_keys(layer: Layer) -> None:
    """Here, because the file that a wrong key came from is not known once the layers are merged."""
    require("recipe" not in layer.content, f"{layer.file} must begin with the line `# @package _global_`.")
    for name, value in layer.content.items():
        if name in SECTIONS:
            require(
                isinstance(value, dict),
                f"{layer.file}: `{name}: {value}` must have keys indented under it. To choose an option of the group, "
                f"put `- override /{name}: OPTION` under `defaults:`.",
            )
            for inner in value:
                _check_key(layer.file, f"{name}.{inner}", str(inner))
        elif name != "hydra":
            _check_key(layer.file, str(name), str(name))


def _check_key(file: str, key: str, written: str) -> None:
    outer, dot, inner = written.partition(".")
    require(
        not dot, f"{file}: a file cannot join keys with a dot, as in {written}. Indent `{inner}:` under `{outer}:`."
    )
    if key not in TYPES:
        raise UserError(f"{file}: {unknown_key(key)}")
