"""Writing a model as a Hugging Face checkpoint, one file's worth of tensors at a time."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from moe.atomic import replacing
from moe.config.model import Architecture
from moe.data.tokenizer import Tokenizer
from moe.errors import UserError, require
from moe.hub.families import FAMILIES, write_config
from moe.hub.family import Family
from moe.hub.files import INDEX, SINGLE, write_json
from moe.hub.layout import as_layer
from moe.hub.origin import Origin
from moe.model.decoder import stored_tensors
from moe.model.weights import WeightSource

log = logging.getLogger(__name__)

SHARD_BYTES = 2 * 1000**3
_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"


@contextlib.contextmanager
def new_folder(out: Path, action: str) -> Iterator[Path]:
    """A folder to fill, which appears as `out` whole or not at all. `action` names the work in an error."""
    from safetensors import SafetensorError

    try:
        with replacing(out) as partial:
            partial.mkdir(parents=True)
            yield partial
    except (UserError, OSError, SafetensorError) as error:
        raise UserError(f"Cannot {action} to {out}: {error}") from error


def write_model(
    folder: Path,
    architecture: Architecture,
    source: WeightSource,
    dtype: torch.dtype | None,
    tokenizer: Tokenizer | None,
    origin: Origin,
) -> str:
    """Returns the model type. `dtype=None` keeps the stored ones; the selection bias always keeps its own."""
    config = write_config(architecture, origin.model_type)
    family, depth = FAMILIES[config["model_type"]], architecture.model.mtp_depth
    theirs = family.read(config)
    if family.has_mtp:
        theirs.model = replace(theirs.model, mtp_depth=depth)
        config["num_nextn_predict_layers"] = depth
    elif depth:
        log.warning(f"{family.model_type} has no multi-token prediction, so model.mtp_depth={depth} is left out.")
        architecture = architecture.for_inference()
    for name in stored_tensors(architecture, True).keys() - stored_tensors(architecture, False).keys():
        require(
            family.has_selection_bias or not source.read(name, (slice(None),)).any(),
            f"transformers' {family.model_type} has no selection bias, and this model's is not zero: it would choose "
            "other experts. Only a model trained with balance.bias_rate=0 can be exported to it.",
        )
    usual = dtype or embedding_dtype(source)
    _write_shards(folder, _pieces(family, _tensors(architecture, theirs, family, source, usual), dtype))

    end_of_text = tokenizer.end_of_text if tokenizer else None
    config |= {"dtype": str(usual).removeprefix("torch.")} | origin.config_ids(end_of_text)
    write_json(folder / "config.json", config)
    if tokenizer is not None:
        tokenizer.save(folder, pretrained=True)  # as the source has it
    origin.export(folder, end_of_text)
    return family.model_type


def embedding_dtype(source: WeightSource) -> torch.dtype:
    """That of the model as a whole, since no release quantises its embedding."""
    return source.read(_EMBEDDING, (slice(1), slice(None))).dtype


def _tensors(
    ours: Architecture, theirs: Architecture, family: Family, source: WeightSource, dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    """All that transformers expects, by our names. What the model lacks is zeros of `dtype`."""
    model, held, everything = theirs.model, stored_tensors(ours, True), slice(None)
    for name, like in stored_tensors(theirs, family.has_selection_bias).items():
        tensor = source.read(name, (everything,) * like.ndim) if name in held else torch.zeros(like.shape, dtype=dtype)
        yield as_layer(name, model.layers), tensor
    for name, shape in family.layout.idle(theirs).items():
        yield name, torch.zeros(shape, dtype=dtype)
    copies = {_EMBEDDING: _EMBEDDING, "shared_head.head.weight": _EMBEDDING if model.tie_embeddings else _HEAD}
    for layer in range(model.layers, model.layers + model.mtp_depth):  # as the releases have them
        for copy, name in copies.items():
            yield f"layers.{layer}.{copy}", source.read(name, (everything, everything))


def _pieces(
    family: Family, tensors: Iterator[tuple[str, Tensor]], dtype: torch.dtype | None
) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in tensors:
        target = tensor.dtype if dtype is None or name.endswith("selection_bias") else dtype
        for key, piece in family.layout.pieces(name, tensor).items():
            # A copy, since safetensors refuses views that share memory.
            yield key, piece.to(target, copy=True, memory_format=torch.contiguous_format)


def _write_shards(folder: Path, tensors: Iterator[tuple[str, Tensor]]) -> None:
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
        name = f"model-{index + 1:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else SINGLE
        (folder / str(index)).rename(folder / name).chmod(folder.stat().st_mode & 0o666)  # safetensors writes 0600
        weight_map |= dict.fromkeys(keys, name)
    if len(shards) > 1:
        write_json(folder / INDEX, {"metadata": {"total_size": total_bytes}, "weight_map": weight_map})
