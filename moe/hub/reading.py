"""A Hugging Face checkpoint, in a folder or on the Hub, read one slice at a time."""

import functools
import json
import logging
import math
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moe.errors import UserError, require
from moe.hub.families import FAMILIES, read_config
from moe.hub.names import is_stacked, split_names, split_tensors, whole_name
from moe.model.decoder import stored_tensors

log = logging.getLogger(__name__)

_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
_SMALL_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.*"]


class HubModel:
    """Opening it reads the config alone, so that a refusal or a plan does not wait for the weights to download."""

    def __init__(self, source: str) -> None:
        self.source = source
        folder = self._fetch(_SMALL_FILES)
        self.tokenizer = str(folder) if (folder / "tokenizer.json").is_file() else None
        stored = _read_json(folder / "config.json")
        try:
            self.architecture = read_config(stored)
        except UserError as error:
            raise UserError(f"Cannot use {source}, by its config.json: {error}") from None
        self.model_type = stored["model_type"]
        self.family = FAMILIES[self.model_type]

    def _fetch(self, patterns: list[str]) -> Path:
        if (folder := Path(self.source).expanduser()).is_dir():
            return folder
        problem = f"{self.source} is not a folder"
        require(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", self.source), f"{problem}, nor a Hub id such as owner/name.")
        from huggingface_hub import snapshot_download

        try:
            return Path(snapshot_download(self.source, allow_patterns=patterns))
        except Exception as error:  # the Hub's errors, its HTTP client's and the disk's share no class
            raise UserError(f"{problem}, and the Hub did not deliver it: {str(error).splitlines()[0]}") from error

    def check(self) -> None:
        """Downloads the weights if need be. Every tensor must be there with its shape, and nothing else."""
        shapes = {key: tuple(file.get_slice(key).get_shape()) for key, file in self._files.items()}
        packed = [
            key for key, file in self._files.items() if file.get_slice(key).get_dtype() not in ("F32", "BF16", "F16")
        ]
        require(not packed, f"{self.source} is quantised: {_some(packed)}. Use a bf16, fp16 or fp32 copy of the model.")

        expected: dict[str, tuple[int, ...]] = {}
        for name, tensor in stored_tensors(self.architecture, self.family.has_selection_bias).items():
            whole = {whole_name(name): tensor}
            pieces = whole if whole_name(name) in shapes else split_tensors(name, tensor, self.model_type)
            expected |= {key: tuple(piece.shape) for key, piece in pieces.items()}
        extra = [key for key, shape in shapes.items() if key not in expected and math.prod(shape)]
        predicting = [key for key in extra if self._predicts_further_tokens(key)]
        problems = {
            "missing": [key for key in expected if key not in shapes],
            "unexpected": sorted(set(extra) - set(predicting)),
            "of another shape": [
                f"{key} is {list(shapes[key])}, not {list(shape)}"
                for key, shape in expected.items()
                if shapes.get(key, shape) != shape
            ],
        }
        lines = [f"{kind}: {_some(keys)}" for kind, keys in problems.items() if keys]
        require(not lines, "\n  ".join([f"The tensors of {self.source} do not match its config.json:", *lines]))
        if predicting:
            log.warning(f"Left out of {self.source}, as multi-token prediction is not trained: {_some(predicting)}.")

    def _predicts_further_tokens(self, key: str) -> bool:
        layer = re.match(r"model\.layers\.(\d+)\.", key)
        return self.family.has_selection_bias and bool(layer and int(layer[1]) >= self.architecture.model.layers)

    def read(self, name: str, part: tuple[slice, ...]) -> Tensor:
        if name.endswith("selection_bias") and not self.family.has_selection_bias:
            return torch.zeros(self.architecture.moe.num_experts)[part]
        for key in (whole_name(name), *([] if is_stacked(name) else split_names(name, self.model_type))):
            if key in self._files:
                return self._files[key].get_slice(key)[part]
        experts = range(self.architecture.moe.num_experts)[part[0]]
        keys = (split_names(name, self.model_type, expert) for expert in experts)
        return torch.stack([torch.cat([self._files[key].get_tensor(key) for key in each])[part[1:]] for each in keys])

    @functools.cached_property
    def _files(self) -> dict[str, Any]:
        """The open, memory-mapped file of each tensor."""
        from safetensors import SafetensorError, safe_open

        folder = self._fetch([_INDEX, "model*.safetensors"])
        if (folder / _SINGLE).is_file() or not (folder / _INDEX).is_file():
            require(
                (folder / _SINGLE).is_file(),
                f"{self.source} has no {_SINGLE} or {_INDEX}. We read safetensors only, since other formats can run "
                "code; transformers' save_pretrained converts them.",
            )
            names = [_SINGLE]
        else:
            names = sorted(set(_read_json(folder / _INDEX).get("weight_map", {}).values()))
        files: dict[str, Any] = {}
        for name in names:
            try:
                file = safe_open(folder / name, framework="pt")
            except (OSError, SafetensorError) as error:
                raise UserError(f"Cannot read {folder / name}: {error}. Download or copy it again.") from error
            files |= dict.fromkeys(file.keys(), file)
        return files


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise UserError(f"{path.parent} has no {path.name} and no checkpoints, so it holds no model.") from None
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error
    require(isinstance(content, dict), f"{path} does not hold a JSON object.")
    return content


def _some(items: list[str]) -> str:
    return "; ".join(items[:3]) + (f" and {len(items) - 3} more" if len(items) > 3 else "")
