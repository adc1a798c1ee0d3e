"""A Hugging Face checkpoint as the decoder's tensors, read one slice at a time."""

import re
from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor

from moe.config.model import Architecture
from moe.errors import UserError, require
from moe.hub.families import FAMILIES, read_config
from moe.hub.files import TensorFiles, fetch, read_json
from moe.hub.layout import as_layer, is_of_experts
from moe.hub.origin import GENERATION, TEMPLATES, Origin
from moe.hub.quantization import Shape, read_quantization
from moe.model.decoder import stored_tensors

_TOKENIZER = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"]
_ADAPTERS = "adapter_config.json"
_SMALL_FILES = ["config.json", _ADAPTERS, GENERATION, *_TOKENIZER, "chat_template.*", f"{TEMPLATES}/*.jinja"]
# What transformers ignores too: a table that the config gives, and the scales of quantised activations.
_IGNORED = re.compile(r".*\.(rotary_emb\.inv_freq|\w*activation_scale)")
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class HubModel:
    """Opening it reads the config alone, so that a refusal or a plan does not wait for the weights to download."""

    def __init__(self, source: str) -> None:
        self.source = source
        folder = fetch(source, _SMALL_FILES)
        require(
            not (folder / _ADAPTERS).exists(),
            f"{source} has an {_ADAPTERS}, and we do not read PEFT's adapters. Name the run that they were exported "
            "from, or a folder that holds only the merged model, as PEFT's merge_and_unload() makes it.",
        )
        require(
            (folder / "config.json").exists(), f"{source} has no config.json and no checkpoints, so it holds no model."
        )
        self.tokenizer = str(folder) if (folder / "tokenizer.json").is_file() else None
        stored = read_json(folder / "config.json")
        try:
            self.architecture = read_config(stored)  # without multi-token prediction, which `read` has all the same
            self.files = TensorFiles(source, read_quantization(stored.get("quantization_config")))
        except UserError as error:
            raise UserError(f"Cannot use {source}, by its config.json: {error}") from None
        self.model_type = stored["model_type"]
        self.family = FAMILIES[self.model_type]
        self.origin = Origin.of_release(folder, stored)
        self.announces_mtp = self.family.has_mtp and bool(stored.get("num_nextn_predict_layers"))

    def check(self) -> None:
        """Every tensor must be there with its shape, and nothing else. The index is checked before the download."""
        architecture = self.with_mtp()
        self._compare(architecture, dict.fromkeys(self.files.listed()))
        self._compare(architecture, dict(self.files.shapes))
        if architecture.model.tie_embeddings and _HEAD in self.files:
            require(
                torch.equal(self.files.read(_HEAD), self.files.read(_EMBEDDING)),
                f"{self.source} has tie_word_embeddings=true, and an {_HEAD} that is not its embedding. "
                "Set that key to false in its config.json.",
            )

    def with_mtp(self) -> Architecture:
        """With as many layers of multi-token prediction as the files hold whole. A config is no guide to that."""
        whole, listed = self.architecture, self.files.listed()
        while f"model.layers.{whole.model.layers + whole.model.mtp_depth}.eh_proj.weight" in listed:
            deeper = replace(whole, model=replace(whole.model, mtp_depth=whole.model.mtp_depth + 1))
            if not self.family.has_mtp or any(key not in listed for key in self._expected(deeper, listed)):
                break
            whole = deeper
        return whole

    def beyond(self, architecture: Architecture) -> list[str]:
        """The tensors of multi-token prediction that `architecture` has no layer for."""
        depth = architecture.model.layers + architecture.model.mtp_depth
        return sorted(key for key in self.files.listed() if self.family.has_mtp and _layer_of(key) >= depth)

    def read(self, name: str, part: tuple[slice, ...]) -> Tensor:
        layout, experts = self.family.layout, self.architecture.moe.num_experts
        if name.endswith("selection_bias") and not self.family.has_selection_bias:
            return torch.zeros(experts)[part]
        name = as_layer(name, self.architecture.model.layers)
        for key in (key for key in layout.whole_names(name) if key in self.files):
            if not is_of_experts(name):
                return self.files.read(key, part)
            return layout.unpack(name, self.files.read(key, part[:1]))[:, *part[1:]]
        keys = (layout.expert_names(name, expert) for expert in range(experts)[part[0]])
        return torch.stack([torch.cat([self.files.read(key) for key in each])[part[1:]] for each in keys])

    def _expected(self, architecture: Architecture, found: Collection[str]) -> dict[str, Shape]:
        """A release splits the experts, and transformers can also save them as it holds them."""
        layout = self.family.layout
        expected: dict[str, Shape] = {}
        for name, tensor in stored_tensors(architecture, self.family.has_selection_bias).items():
            name = as_layer(name, architecture.model.layers)
            whole = next((key for key in layout.whole_names(name) if key in found), None)
            pieces = layout.pieces(name, tensor) if whole is None else {whole: layout.pack(name, tensor)}
            expected |= {key: tuple(piece.shape) for key, piece in pieces.items()}
        return expected

    def _compare(self, architecture: Architecture, found: dict[str, Shape | None]) -> None:
        layout, expected = self.family.layout, self._expected(architecture, found)
        optional = {layout.in_memory(name): shape for name, shape in layout.idle(architecture).items()}
        optional[_HEAD] = expected[_EMBEDDING]
        problems = {
            "missing": [key for key in expected if key not in found],
            "unexpected": sorted(key for key in found.keys() - expected - optional.keys() if not self._is_spare(key)),
            "of another shape": [
                f"{key} is {list(given)}, not {list(shape)}"
                for key, shape in (optional | expected).items()
                if (given := found.get(key)) is not None and given != shape
            ],
        }
        lines = [f"{kind}: {some(keys)}" for kind, keys in problems.items() if keys]
        require(not lines, "\n  ".join([f"The tensors of {self.source} do not match its config.json:", *lines]))

    def _is_spare(self, key: str) -> bool:
        """A layer of multi-token prediction has copies of the embedding and the head, and may be incomplete."""
        return bool(_IGNORED.fullmatch(key)) or (
            self.family.has_mtp and _layer_of(key) >= self.architecture.model.layers
        )


def _layer_of(key: str) -> int:
    layer = re.match(r"model\.layers\.(\d{1,9})\.", key)
    return int(layer[1]) if layer else -1


def some(items: list[str]) -> str:
    return "; ".join(items[:3]) + (f" and {len(items) - 3} more" if len(items) > 3 else "")
