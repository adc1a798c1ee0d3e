"""What `init_from=` changes in a composed config."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from moe.errors import require

log = logging.getLogger(__name__)

ARCHITECTURE = ("model", "moe", "router", "topk")
THE_USERS = ("model.recompute", "model.compile", "moe.capacity_factor", "moe.drop_by", "moe.pad_to_capacity")


def adopt_architecture(
    config: dict[str, Any], overrides: Sequence[str], with_family: Callable[[str], dict[str, Any]]
) -> None:
    """Gives `config` the stored model's architecture, and its tokenizer unless another was chosen."""
    from moe.hub.families import FAMILIES  # late, so that other configs do not wait for torch
    from moe.hub.reading import HubModel
    from moe.runs.stored_model import open_model

    source = str(config["init_from"])
    stored, model = open_model(source), config["model"]
    typed = {override.partition("=")[0].lstrip("+") for override in overrides}
    if config["data"]["tokenizer"] == "bytes" and "data.tokenizer" not in typed:
        require(
            stored.tokenizer, f"{source} has no tokenizer.json. Set data.tokenizer to the one that it was trained with."
        )
        config["data"]["tokenizer"] = stored.tokenizer
    require(
        not model["dense"] or not stored.architecture.model.moe_layers,
        f"model.dense=true cannot start from {source}, which has experts. Leave out one of the two.",
    )
    held = stored.architecture.model.mtp_depth
    depth = model["mtp_depth"] if model["mtp_depth"] or "model.mtp_depth" in typed else held
    if isinstance(stored, HubModel):
        held = stored.with_mtp().model.mtp_depth if depth else 0  # only then is its index worth fetching
        if stored.announces_mtp and not depth and "model.mtp_depth" not in typed:
            log.warning(f"The multi-token prediction of {source} is left out. model.mtp_depth=1 loads it.")
    require(
        depth <= held,
        f"model.mtp_depth={depth}, but {source} has {held} layer(s) of multi-token prediction. Lower model.mtp_depth.",
    )

    for group in ARCHITECTURE:
        for name, value in asdict(getattr(stored.architecture, group)).items():
            key, given = f"{group}.{name}", config[group][name]
            if key in (*THE_USERS, "model.mtp_depth"):
                continue
            if given != value and (key in typed or (group in typed and key in ("router.score", "topk.groups"))):
                log.warning(f"{key}={given} is ignored: init_from has {value}.")
            config[group][name] = value
    model["mtp_depth"] = depth

    if family := FAMILIES.get(stored.origin.model_type or ""):
        if "moe" not in typed:
            # The default family's balance could train a selection bias that this family cannot be exported with.
            config["balance"] = with_family(family.preset)["balance"]
        if config["balance"]["bias_rate"] and stored.architecture.model.moe_layers and not family.has_selection_bias:
            log.warning(
                f"{family.model_type} has no selection bias, so balance.bias_rate above 0 rules out `moe export`."
            )
