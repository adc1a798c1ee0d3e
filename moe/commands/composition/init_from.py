"""What `init_from=` changes in a composed config."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

log = logging.getLogger(__name__)

ARCHITECTURE = ("model", "moe", "router", "topk")
THE_USERS = ("model.recompute", "model.compile", "moe.capacity_factor", "moe.drop_by", "moe.pad_to_capacity")


def adopt_architecture(
    config: dict[str, Any], overrides: Sequence[str], with_family: Callable[[str], dict[str, Any]]
) -> None:
    """Gives `config` the stored model's architecture, and its tokenizer unless another was chosen."""
    from moe.hub.reading import HubModel  # late, so that other configs do not wait for torch
    from moe.runs.stored_model import open_model

    stored = open_model(str(config["init_from"]))
    typed = {override.partition("=")[0].lstrip("+") for override in overrides}
    if isinstance(stored, HubModel) and "moe" not in typed:
        # The default family's balance could train a selection bias that this family cannot be exported with.
        config["balance"] = with_family(stored.family.preset)["balance"]
    if stored.tokenizer and config["data"]["tokenizer"] == "bytes" and "data.tokenizer" not in typed:
        config["data"]["tokenizer"] = stored.tokenizer

    for group in ARCHITECTURE:
        for name, value in asdict(getattr(stored.architecture, group)).items():
            key, given = f"{group}.{name}", config[group][name]
            if key in THE_USERS:
                continue
            if given != value and (key in typed or (group in typed and key in ("router.score", "topk.groups"))):
                log.warning(f"{key}={given} is ignored: init_from has {value}.")
            config[group][name] = value
    if isinstance(stored, HubModel) and config["balance"]["bias_rate"] and not stored.family.has_selection_bias:
        log.warning(f"{stored.model_type} has no selection bias, so balance.bias_rate above 0 rules out `moe export`.")
