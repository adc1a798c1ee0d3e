"""The keys of our full-size recipes that suit only the whole model, from scratch, on all its ranks.

They give way to a command that shrinks such a recipe, starts it from stored weights or carries on a run. Any layout
gives way to a search for one.
"""

import contextlib
import itertools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

from moe.config.data import DataConfig
from moe.config.layout import divisors
from moe.config.schema import Config
from moe.config.trainer import TrainerConfig
from moe.errors import UserError

log = logging.getLogger(__name__)

FULL_SIZE = ("deepseek_v3", "glm45_355b", "glm45_air", "glm45_air_128k", "mixtral_8x7b", "olmoe_1b_7b", "qwen3_30b")
_TUNED = {"data.tokenizer", "model.mtp_depth", "balance.global_counts", "parallel.pp"}


def tuned_keys(overrides: Sequence[str]) -> set[str]:
    """Those that such a recipe may have set, and that were not typed."""
    typed = _typed(overrides)
    return _TUNED - typed.keys() if typed.get("recipe") in FULL_SIZE else set()


def give_way(values: dict[str, Any], overrides: Sequence[str]) -> None:
    """To `init_from`, which brings a tokenizer and MTP layers of its own, and to another vocabulary."""
    tuned, is_stored = tuned_keys(overrides), values["init_from"] is not None
    if "data.tokenizer" in tuned and (is_stored or {"model", "model.vocab_size"} & _typed(overrides).keys()):
        values["data"]["tokenizer"] = "bytes"
    if "model.mtp_depth" in tuned and is_stored:
        values["model"]["mtp_depth"] = 0


def with_any_pipeline(build: Callable[[dict[str, Any]], Config], values: Any, overrides: Sequence[str]) -> Config:
    """Without the recipe's, if only that stands in the way."""
    try:
        return build(values)
    except UserError as error:
        if "parallel.pp" not in tuned_keys(overrides) or values["parallel"]["pp"] == 1:
            raise
        config = build(values | {"parallel": values["parallel"] | {"pp": 1}})
        log.warning(f"The recipe's pipeline is left out: {error}")
        return config


def with_any_layout(build: Callable[[dict[str, Any]], Config], values: Any) -> Config:
    """With its own if these ranks can have that, and otherwise with the plainest that they can."""
    try:
        return build(values)
    except UserError:
        world, widest = TrainerConfig(**values["trainer"]).world_size, DataConfig(**values["data"]).micro_batch
        pipelines = [pp for pp in divisors(world) if pp <= values["model"]["layers"]]
        for pp, cp in itertools.product(pipelines, divisors(math.gcd(world, values["model"]["heads"]))):
            layout = {"replicate": 1, "ep": 1, "pp": pp, "pp_interleave": 1, "pp_layers": None, "cp": cp}
            for micro_batch in reversed(divisors(widest)) if widest else [widest]:
                data = values["data"] | {"micro_batch": micro_batch}
                with contextlib.suppress(UserError):
                    return build(values | {"parallel": values["parallel"] | layout, "data": data})
        raise


def _typed(overrides: Sequence[str]) -> dict[str, str]:
    return {key.lstrip("+"): value for key, _, value in (override.partition("=") for override in overrides)}
