"""Writing LoRA's adapters as PEFT stores them, for the model that transformers makes of their base."""

import logging
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moe.config.lora import LoraConfig
from moe.config.model import Architecture
from moe.errors import require
from moe.hub.families import FAMILIES, write_config
from moe.hub.files import write_json
from moe.hub.layout import Layout, is_of_experts
from moe.model.decoder import stored_tensors
from moe.model.lora.adapters import factor_names
from moe.model.lora.merging import Trained

log = logging.getLogger(__name__)

_WHOLE_ROLES = ("embedding", "norm", "router", "head")  # whose modules have no others inside, so PEFT can copy them
_MERGE = "Leave out --adapter, which merges all that was trained into the base."


def write_adapter(
    folder: Path,
    architecture: Architecture,
    lora: LoraConfig,
    trained: Trained,
    dtype: torch.dtype | None,
    model_type: str | None,
    base: str | None,
) -> None:
    """`trained` has the factors and the unfrozen tensors. `base` is what transformers opens as their base, if any."""
    from safetensors.torch import save_file

    for role in lora.unfreeze:
        require(role in _WHOLE_ROLES, f"PEFT's format has no place for lora.unfreeze={role}. {_MERGE}")
    require(
        "embedding" not in lora.unfreeze or not architecture.model.tie_embeddings,
        f"PEFT would untie the head from the embedding that lora.unfreeze=embedding trained. {_MERGE}",
    )
    config = write_config(architecture, model_type)
    family = FAMILIES[config["model_type"]]
    layout, theirs = family.layout, stored_tensors(family.read(config), family.has_selection_bias)
    for name in stored_tensors(architecture, True).keys() - theirs.keys():
        require(
            not (name.endswith("selection_bias") and name in trained and trained[name].any()),
            f"transformers' {family.model_type} has no selection bias, and this run trained one. Only a run with "
            "balance.bias_rate=0 can be exported to it.",
        )
    if depth := architecture.model.mtp_depth:
        log.warning(
            f"transformers runs no multi-token prediction, so what model.mtp_depth={depth} trained is left out."
        )

    adapted = [name for name in theirs if factor_names(name)[0] in trained]
    whole = {_owner(layout, name) for name in theirs if name in trained}
    tensors = {key: factor for name in adapted for key, factor in _factors(layout, name, trained).items()}
    for name, like in theirs.items():
        if _owner(layout, name) in whole:  # a bias that only transformers' module has is zero
            tensors[layout.in_memory(name)] = trained[name] if name in trained else torch.zeros(like.shape)
    stored = {
        f"base_model.model.{key}": tensor.to(None if key.endswith("correction_bias") else dtype).contiguous()
        for key, tensor in tensors.items()
    }
    save_file(stored, path := folder / "adapter_model.safetensors", metadata={"format": "pt"})
    path.chmod(folder.stat().st_mode & 0o666)  # safetensors writes 0600
    write_json(folder / "adapter_config.json", _settings(layout, lora, adapted, whole, base))


def _owner(layout: Layout, name: str) -> str:
    return layout.in_memory(name).rpartition(".")[0]


def _factors(layout: Layout, name: str, trained: Trained) -> dict[str, Tensor]:
    (a, b), owner = (trained[factor] for factor in factor_names(name)), _owner(layout, name)
    if is_of_experts(name):
        # PEFT has A as [E * r, in] and B as [out, r * E]. Each column of B orders the outputs as a bias does.
        a, b = a.flatten(0, 1), layout.pack(name, b.permute(2, 0, 1).flatten(0, 1)).T
        # It wraps the module once for each of its two matrices, and the first wrapper ends up inside.
        owner += ".base_layer" if name.endswith("gate_up_proj") else ""
    return {f"{owner}.lora_A.weight": a, f"{owner}.lora_B.weight": b}


def _settings(
    layout: Layout, lora: LoraConfig, adapted: list[str], whole: set[str], base: str | None
) -> dict[str, Any]:
    def in_any_layer(names: list[str]) -> list[str]:
        return sorted({re.sub(r"^model\.layers\.\d+\.", "", name) for name in names})

    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": 0.0,
        "target_modules": in_any_layer([_owner(layout, name) for name in adapted if not is_of_experts(name)]),
        "target_parameters": in_any_layer([layout.in_memory(name) for name in adapted if is_of_experts(name)]),
        "modules_to_save": sorted(whole) or None,
        "inference_mode": True,
    }
