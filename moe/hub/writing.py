"""Writing a model as a Hugging Face checkpoint, one file's worth of tensors at a time."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moe.config.model import Architecture
from moe.errors import require
from moe.hub.families import FAMILIES, write_config
from moe.hub.names import split_tensors
from moe.model.decoder import stored_tensors
from moe.model.weights import WeightSource

SHARD_BYTES = 2 * 1000**3


def write_model(
    folder: Path, architecture: Architecture, source: WeightSource, dtype: torch.dtype | None, end_of_text: int | None
) -> str:
    """Returns the model type. `dtype=None` keeps the stored ones; the selection bias always keeps its own."""
    config = write_config(architecture)
    model_type = config["model_type"]
    for name in stored_tensors(architecture, True).keys() - stored_tensors(architecture, False).keys():
        require(
            FAMILIES[model_type].has_selection_bias or not source.read(name, (slice(None),)).any(),
            f"transformers' {model_type} has no selection bias, and this model's is not zero: it would choose other "
            "experts. Only a model trained with balance.bias_rate=0 can be exported to it.",
        )
    stored_dtype = _write_shards(folder, _tensors(architecture, source, model_type, dtype))
    config |= {"dtype": str(stored_dtype).removeprefix("torch.")}
    config |= {"bos_token_id": None, "eos_token_id": end_of_text, "pad_token_id": None}
    _write_json(folder / "config.json", config)
    return model_type


def _tensors(
    architecture: Architecture, source: WeightSource, model_type: str, dtype: torch.dtype | None
) -> Iterator[tuple[str, Tensor]]:
    for name, like in stored_tensors(architecture, FAMILIES[model_type].has_selection_bias).items():
        tensor = source.read(name, (slice(None),) * like.ndim)
        target = tensor.dtype if dtype is None or name.endswith("selection_bias") else dtype
        for key, piece in split_tensors(name, tensor, model_type).items():
            yield key, piece.to(target, copy=True)  # a copy, since safetensors refuses views that share memory
        if name.endswith("selection_bias") and not architecture.moe.num_shared:  # transformers builds them, empty
            prefix, hidden = f"model.{name.split('.router.')[0]}.shared_experts", architecture.model.hidden
            for part, shape in (("gate", (0, hidden)), ("up", (0, hidden)), ("down", (hidden, 0))):
                yield f"{prefix}.{part}_proj.weight", torch.empty(shape, dtype=dtype)


def _write_shards(folder: Path, tensors: Iterator[tuple[str, Tensor]]) -> torch.dtype:
    """Returns the dtype of the last tensor, which is the head."""
    from safetensors.torch import save_file

    shards: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    pending_bytes = total_bytes = 0

    def flush() -> None:
        save_file(pending, folder / str(len(shards)), metadata={"format": "pt"})
        shards.append(list(pending))
        pending.clear()

    for key, tensor in tensors:
        if pending and pending_bytes + tensor.nbytes > SHARD_BYTES:
            flush()
            pending_bytes = 0
        pending[key] = tensor
        pending_bytes, total_bytes = pending_bytes + tensor.nbytes, total_bytes + tensor.nbytes
    flush()

    weight_map: dict[str, str] = {}
    for index, keys in enumerate(shards):
        name = f"model-{index + 1:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else "model.safetensors"
        (folder / str(index)).rename(folder / name).chmod(folder.stat().st_mode & 0o666)  # safetensors writes 0600
        weight_map |= dict.fromkeys(keys, name)
    if len(shards) > 1:
        index_file = folder / "model.safetensors.index.json"
        _write_json(index_file, {"metadata": {"total_size": total_bytes}, "weight_map": weight_map})
    return tensor.dtype


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
