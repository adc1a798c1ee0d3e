"""A trained model wherever it is stored: a run's folder, a checkpoint, a Hugging Face folder or the Hub."""

import functools
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moe.config.layer import BackendConfig, MoEConfig, RouterConfig, TopKConfig
from moe.config.model import Architecture, ModelConfig
from moe.hub.reading import HubModel
from moe.model.decoder import Decoder
from moe.model.weights import load_weights
from moe.runs.checkpoint import TensorReader, load_checkpoint, open_checkpoint, verify_checkpoint
from moe.runs.paths import checkpoints_in, is_checkpoint, run_named_by
from moe.runs.resume import newest_whole

_CALLED = "The run "


class TrainedModel:
    """The weights in one of our checkpoints, without the optimizer's state."""

    def __init__(self, source: str) -> None:
        self._source = source
        path, (config, vocab_size), _ = newest_whole(source, _config_and_vocabulary, _CALLED)
        model = ModelConfig(**config["model"])
        self.architecture = Architecture(
            model=replace(
                model,
                vocab_size=vocab_size,
                max_positions=max(model.max_positions or 0, config["data"]["seq_len"]),
            ),
            moe=MoEConfig(**config["moe"]),
            router=RouterConfig(**config["router"]),
            topk=TopKConfig(**config["topk"]),
            backend=BackendConfig(name="auto"),
        )
        self.seq_len: int = config["data"]["seq_len"]
        self.tokenizer = str(path) if (path / "tokenizer.json").is_file() else config["data"]["tokenizer"]

    def check(self) -> None:
        """Its tensors are checked as they are read."""

    def fill(self, tensors: dict[str, Tensor]) -> None:
        state = {f"model.{name}": tensor for name, tensor in tensors.items()}
        newest_whole(self._source, lambda path: load_checkpoint(path, state), _CALLED)

    def read(self, name: str, part: tuple[slice, ...]) -> Tensor:
        return self._tensors.read(f"model.{name}")[part]

    @functools.cached_property
    def _tensors(self) -> TensorReader:
        """`read` could not turn to an earlier checkpoint half-way, so it begins with one that is known to be whole."""
        return TensorReader(newest_whole(self._source, verify_checkpoint, _CALLED)[0])


def _config_and_vocabulary(path: Path) -> tuple[dict[str, Any], int]:
    progress = open_checkpoint(path)
    return progress.config, progress.vocab_size or (TensorReader(path).shape("model.lm_head.weight") or [0])[0]


def open_model(source: str) -> TrainedModel | HubModel:
    path = Path(source).expanduser()
    is_ours = is_checkpoint(path) or checkpoints_in(run_named_by(path)) or (path / "run.json").exists()
    return TrainedModel(source) if is_ours else HubModel(source)


class _LogitsOnly(Decoder):
    def forward(self, tokens: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(tokens).logits


def load_model(path: str | os.PathLike[str]) -> torch.nn.Module:
    """A module in eval mode that maps token ids [B, S] to logits [B, S, V]. It is fp32, on the CPU, and drops no token.

    `path` is a run's folder (its newest whole checkpoint), a checkpoint, a Hugging Face folder or a Hub id.
    """
    return build_model(open_model(os.fspath(path)))


def build_model(stored: TrainedModel | HubModel) -> torch.nn.Module:
    stored.check()
    architecture = stored.architecture.for_inference()
    with torch.device("meta"):
        model = _LogitsOnly(architecture, architecture.model.vocab_size or 0)
    load_weights(model.to_empty(device="cpu"), stored)
    return model.eval()
