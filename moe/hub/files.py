"""The files of a Hugging Face checkpoint, in a folder or on the Hub. Each is fetched when it is first needed."""

import functools
import glob
import json
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from moe.errors import UserError, require
from moe.hub.quantization import BlockFp8, Mxfp4, Shape

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
_FLOATS = ("F32", "BF16", "F16")


class _NoBar(tqdm):
    """One command looks up a model's small files several times, and the client would draw a bar each time."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


def fetch(source: str, patterns: list[str], show_progress: bool = False) -> Path:
    """The folder of `source`, with those of its files that match."""
    if (folder := Path(source).expanduser()).is_dir():
        return folder
    problem = f"{source} is not a folder"
    require(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source), f"{problem}, nor a Hub id such as owner/name.")
    from huggingface_hub import snapshot_download

    try:
        # With the config, since the client warns when nothing matches, and a model need not have an index.
        wanted, bar = ["config.json", *patterns], None if show_progress else _NoBar
        return Path(snapshot_download(source, allow_patterns=wanted, tqdm_class=bar))
    except Exception as error:  # the Hub's errors, its HTTP client's and the disk's share no class
        reason = next((line for line in str(error).splitlines() if line), type(error).__name__)
        raise UserError(f"{problem}, and the Hub did not deliver it: {reason}") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error
    require(isinstance(content, dict), f"{path} does not hold a JSON object.")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


class TensorFiles:
    """The tensors in the safetensors files. A quantised one appears as the floats that it stands for."""

    def __init__(self, source: str, quantization: BlockFp8 | Mxfp4 | None) -> None:
        self.source, self.quantization = source, quantization

    def listed(self) -> Collection[str]:
        """Their names, by the index if there is one, for which no weights are fetched."""
        return self._made_of(self._index or self._open).keys()

    @functools.cached_property
    def shapes(self) -> dict[str, Shape]:
        return {name: self._shape(keys) for name, keys in self._parts.items()}

    @functools.cached_property
    def paths(self) -> list[Path]:
        names = sorted(set(self._index.values())) or [SINGLE]
        folder = fetch(self.source, [glob.escape(name) for name in names], show_progress=True)
        require(
            self._index or (folder / SINGLE).is_file(),
            f"{self.source} has no {SINGLE} or {INDEX}. We read safetensors only, since other formats can run "
            "code; transformers' save_pretrained converts them.",
        )
        return [folder / name for name in names]

    def __contains__(self, name: str) -> bool:
        return name in self._parts

    def read(self, name: str, part: tuple[slice, ...] = (slice(None),)) -> Tensor:
        stored = [self._open[key].get_slice(key) for key in self._parts[name]]
        if self.quantization is None or len(stored) == 1:
            return stored[0][part]
        if len(stored[0].get_shape()) == 2:
            return self.quantization.decode(*(each[:] for each in stored))[part]
        experts = zip(*(each[part[0]] for each in stored), strict=True)
        return torch.stack([self.quantization.decode(*expert)[part[1:]] for expert in experts])

    def _shape(self, keys: tuple[str, ...]) -> Shape:
        stored = [self._open[key].get_slice(key) for key in keys]
        dtypes, shapes = [each.get_dtype() for each in stored], [tuple(each.get_shape()) for each in stored]
        if self.quantization is None or len(keys) == 1:
            shape = shapes[0] if dtypes[0] in _FLOATS else None
        else:
            fits = all(dtype in allowed for dtype, allowed in zip(dtypes, self.quantization.dtypes, strict=True))
            shape = self.quantization.shape(*shapes) if fits else None
        if shape is None:
            found = " with ".join(f"{key} of {dtypes[i]} {list(shapes[i])}" for i, key in enumerate(keys))
            raise UserError(
                f"{self.source} is quantised: {found} is not what its quantization_config describes. "
                "Use a bf16, fp16 or fp32 copy of the model."
            )
        return shape

    def _made_of(self, keys: Collection[str]) -> dict[str, tuple[str, ...]]:
        """The stored keys of each tensor: its own, or those of its values and its scales."""
        parts: dict[str, tuple[str, ...]] = {key: (key,) for key in keys}
        if self.quantization is not None:
            values, scales = self.quantization.suffixes
            for name in (key.removesuffix(scales) for key in keys if key.endswith(scales)):
                if name + values in parts:
                    parts[name] = (*parts.pop(name + values), *parts.pop(name + scales))
        return parts

    @functools.cached_property
    def _parts(self) -> dict[str, tuple[str, ...]]:
        return self._made_of(self._open)

    @functools.cached_property
    def _index(self) -> dict[str, str]:
        """The file of each key. Empty if there is one file, which transformers prefers too."""
        path = fetch(self.source, [INDEX]) / INDEX
        if path.with_name(SINGLE).is_file() or not path.is_file():
            return {}
        index: Any = read_json(path).get("weight_map")
        require(index and isinstance(index, dict), f"{path} has no weight_map. Download or copy it again.")
        for name in index.values():
            require(
                isinstance(name, str) and not name.startswith("/") and ".." not in PurePosixPath(name).parts,
                f"{path} names {str(name)[:200]}, which is no file in that folder. Download or copy it again.",
            )
        return index

    @functools.cached_property
    def _open(self) -> dict[str, Any]:
        """The open, memory-mapped file of each key."""
        from safetensors import SafetensorError, safe_open

        files: dict[str, Any] = {}
        for path in self.paths:
            try:
                file = safe_open(path, framework="pt")
            except (OSError, SafetensorError) as error:
                raise UserError(f"Cannot read {path}: {error}. Download or copy it again.") from error
            files |= dict.fromkeys(file.keys(), file)
        return files
