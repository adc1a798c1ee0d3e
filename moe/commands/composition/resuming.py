"""What the run that is resumed changes in a composed config. Its values are data, and never meet OmegaConf."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from moe.commands.composition.init_from import ARCHITECTURE, THE_USERS
from moe.commands.composition.internals import keys_of_group
from moe.commands.composition.keys import SECTIONS, TYPES
from moe.commands.composition.tuning import tuned_keys
from moe.config.stored import dotted_keys
from moe.runs.description import Description, stored_run
from moe.runs.stored_config import AUTOMATIC, is_among, with_keys
from moe.training.launch.environment import launched_ranks

_NEVER_INHERITED = ("resume", "plugins", "callbacks", "debug", "data.new_stage")


def own_run(composed: DictConfig) -> Path | None:
    """The folder that `resume=auto` looks in, of a config that has its `hydra` section."""
    return Path(composed.hydra.run.dir) if composed.get("resume") == "auto" else None


def adopt_stored_run(values: dict[str, Any], overrides: Sequence[str], own: Path | None) -> bool:
    """Whether `values` now has the architecture of its `init_from`, which is then not opened, and may be gone."""
    named = _named_run(values["resume"], own)
    if (found := named or (stored_run(own) if own else None)) is None:
        return False
    run, checkpoint = found
    typed = _typed_keys(overrides)
    if named and _adds_to_the_run(overrides):
        launcher = ("trainer.devices", "trainer.num_nodes") if launched_ranks() else ()
        # The first release stored only what `auto` had become on its machine.
        unknown = [key for key in AUTOMATIC if run.asked is None and not is_among(key, {*map(_key, run.overrides)})]
        skipped = {*typed, *_NEVER_INHERITED, *launcher, *unknown}
        _take(values, _implied(), lambda key: not is_among(key, skipped))
        _take(values, with_keys(run.config, run.asked or {}), lambda key: not is_among(key, skipped))
    for then in (_implied(), run.config):
        _take(values, then, lambda key: key in tuned_keys(overrides) and not is_among(key, typed))
    if values["init_from"] is None or values["init_from"] != run.config["init_from"]:
        return False

    _take(values, run.config, lambda key: is_among(key, ARCHITECTURE) and key not in THE_USERS)
    _take(values, run.config, lambda key: is_among(key, ("balance",)) and not is_among(key, typed))
    if "data.tokenizer" not in typed and (checkpoint / "tokenizer.json").is_file():
        then = run.config["data"]["tokenizer"]
        if values["data"]["tokenizer"] in ("bytes", then):
            values["data"]["tokenizer"] = then if Path(then).exists() else str(checkpoint.resolve())
    return True


def with_inherited_overrides(resume: str | None, overrides: Sequence[str], own: Path | None) -> list[str]:
    """Those of the run whose config is taken, and then the typed ones, for run.json and `moe report`."""
    if not _adds_to_the_run(overrides) or (named := _named_run(resume, own)) is None:
        return [*overrides]
    replaced = {*map(_key, overrides)}
    kept = (each for each in named[0].overrides if _key(each) not in replaced)
    return [*(each for each in kept if not is_among(_key(each), _NEVER_INHERITED)), *overrides]


def _named_run(resume: str | None, own: Path | None) -> tuple[Description, Path] | None:
    if resume is None or resume == "auto":
        return None
    if (named := stored_run(Path(resume).expanduser())) is not None or own is None:
        return named
    # A sweep's job outlives the checkpoint that it branched from, which its run may have pruned since.
    branch = stored_run(own)
    return branch if branch and branch[0].source == resume else None


def _adds_to_the_run(overrides: Sequence[str]) -> bool:
    """A recipe, or a group of the user's own, describes a whole run instead."""
    return all(_key(each).replace("/", ".").partition(".")[0] in (*TYPES, "hydra") for each in overrides)


def _key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def _typed_keys(overrides: Sequence[str]) -> set[str]:
    """A typed group stands for every key that its options set, so that balance=aux also turns a run's bias off."""
    keys = {*map(_key, overrides)}
    return (keys - SECTIONS).union(*map(keys_of_group, keys & SECTIONS))


def _implied() -> dict[str, Any]:
    """What a run did without the keys that its config lacks."""
    config: dict[str, Any] = {}
    for key, value in dotted_keys({}).items():
        group, _, name = key.rpartition(".")
        (config.setdefault(group, {}) if group else config)[name] = value
    return config


def _take(values: dict[str, Any], stored: dict[str, Any], wanted: Callable[[str], bool], prefix: str = "") -> None:
    for name, value in stored.items():
        if isinstance(value, dict) and isinstance(values.get(name), dict):
            _take(values[name], value, wanted, f"{prefix}{name}.")
        elif wanted(prefix + name):
            values[name] = value
