"""A trained model wherever it is stored: a run's folder, a checkpoint, a Hugging Face folder or the Hub."""

import functools
import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moe.config.layer import BackendConfig, MoEConfig, RouterConfig, TopKConfig
from moe.config.lora import LoraConfig
from moe.config.model import Architecture, ModelConfig
from moe.config.schema import Config
from moe.data.tokenizer import load_tokenizer
from moe.errors import require
from moe.hub.origin import Origin
from moe.hub.reading import HubModel
from moe.model.decoder import Decoder
from moe.model.lora.merging import MergedWeights
from moe.model.roles import described_parameters
from moe.model.weights import WeightSource, load_weights, read_shards
from moe.parallel.collectives import on_every_rank
from moe.runs.base import Base, content_hash, find_base
from moe.runs.checkpoint import TensorReader, load_checkpoint, open_checkpoint, verify_checkpoint
from moe.runs.manifest import Progress
from moe.runs.paths import checkpoints_in, is_checkpoint, run_named_by
from moe.runs.resume import ResumePoint, newest_whole

log = logging.getLogger(__name__)

_CALLED = "The run "


class TrainedModel:
    """The weights in one of our checkpoints, without the optimizer's state, and with any adapters merged in."""

    def __init__(self, source: str, beneath: tuple[Path, ...] = ()) -> None:
        """`beneath` has the checkpoints that it is opened as the base of."""
        self._source, self._beneath = source, beneath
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
        self.lora = LoraConfig(**config.get("lora", {}))
        self.seq_len: int = config["data"]["seq_len"]
        sources = [config["data"], *filter(None, config["data"].get("mix", {}).values())]
        self.saw_chats = any(each.get("format") == "chat" for each in sources)
        self.tokenizer = str(path) if (path / "tokenizer.json").is_file() else config["data"]["tokenizer"]
        self.origin = Origin.of_checkpoint(path)

    def check(self) -> None:
        """Its tensors are checked as they are read."""

    def fill(self, tensors: dict[str, Tensor]) -> None:
        if self.lora.rank is not None:
            weights = self.weights
            on_every_rank(lambda: read_shards(tensors, weights))
            return
        state = {f"model.{name}": tensor for name, tensor in tensors.items()}
        newest_whole(self._source, lambda path: load_checkpoint(path, state), _CALLED)

    def read(self, name: str, part: tuple[slice, ...]) -> Tensor:
        return self.weights.read(name, part)

    @functools.cached_property
    def checkpoint(self) -> "Checkpoint":
        """`read` could not turn to an earlier checkpoint half-way, so it begins with one that is known to be whole."""
        return Checkpoint(*newest_whole(self._source, verify_checkpoint, _CALLED)[:2])

    @functools.cached_property
    def weights(self) -> WeightSource:
        """All the ranks ask for it together. After that, each can read alone."""
        own = self.checkpoint
        require(own.path not in self._beneath, f"{own.path} cannot be its own base.")
        base = _base_of(own.path, own.progress, (*self._beneath, own.path))
        return MergedWeights(own, base, self.lora.scale)


class Checkpoint:
    """The model's own tensors in one, by name."""

    def __init__(self, path: Path, progress: Progress) -> None:
        self.path, self.progress, self._tensors = path, progress, TensorReader(path)

    def __contains__(self, name: str) -> bool:
        return self._tensors.shape(f"model.{name}") is not None

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors.read(f"model.{name}")


def _config_and_vocabulary(path: Path) -> tuple[dict[str, Any], int]:
    progress = open_checkpoint(path)
    return progress.config, progress.vocab_size or (TensorReader(path).shape("model.lm_head.weight") or [0])[0]


def open_model(source: str, beneath: tuple[Path, ...] = ()) -> TrainedModel | HubModel:
    path = Path(source).expanduser()
    is_ours = is_checkpoint(path) or checkpoints_in(run_named_by(path)) or (path / "run.json").exists()
    return TrainedModel(source, beneath) if is_ours else HubModel(source)


def first_weights(config: Config, point: ResumePoint | None) -> tuple[WeightSource | None, Base | None]:
    """What a run loads before it restores any checkpoint, and the base that its own checkpoints name."""
    if point is not None:
        return _base_of(point.path, point.progress, ()), point.progress.base
    if config.init_from is None:
        return None, None
    log.info(f"Starting from the weights of {config.init_from}.")
    if config.lora.rank is not None:
        return _open_base(config.init_from, config.model.mtp_depth, ())
    stored = open_model(config.init_from)
    on_every_rank(stored.check)
    return stored, None


def carried_origin(config: Config, resumed: Path | None) -> Origin:
    """What a run's checkpoints keep of the Hugging Face model that it descends from."""
    if resumed is not None:
        return Origin.of_checkpoint(resumed)
    if config.init_from is None:
        return Origin()
    stored, ours = open_model(config.init_from), config.data.tokenizer
    theirs = stored.tokenizer or ours
    is_same = theirs == ours or load_tokenizer(theirs).fingerprint == load_tokenizer(ours).fingerprint
    return stored.origin if is_same else stored.origin.for_another_tokenizer()


def _base_of(checkpoint: Path, progress: Progress, beneath: tuple[Path, ...]) -> WeightSource | None:
    if progress.base is None:
        return None
    mtp_depth = progress.config["model"]["mtp_depth"]
    return find_base(progress.base, checkpoint, lambda place: _open_base(place, mtp_depth, beneath))


def _open_base(source: str, mtp_depth: int, beneath: tuple[Path, ...]) -> tuple[WeightSource, Base]:
    """As much of it as a run with that `mtp_depth` reads. A run's folder stands for its newest checkpoint."""
    stored, folder = open_model(source, beneath), Path(source).expanduser()
    on_every_rank(stored.check)
    if isinstance(stored, TrainedModel):
        whole, weights, location = stored.architecture, stored.weights, str(stored.checkpoint.path)
    else:
        whole, weights, location = stored.with_mtp(), stored, str(folder.resolve()) if folder.is_dir() else source
    require(mtp_depth <= whole.model.mtp_depth, f"{source} lacks the multi-token prediction that the run adapted.")
    used = replace(whole, model=replace(whole.model, mtp_depth=mtp_depth))
    return weights, {"location": location, "sha256": content_hash(weights, used)}


class _LogitsOnly(Decoder):
    def forward(self, tokens: Tensor, *, expert_ids: Tensor | None = None) -> Tensor:  # type: ignore[override]
        """`expert_ids` [B * S, MoE layers, K] replays the routing that an inference engine recorded."""
        return super().forward(tokens, replay=self.replay_of(expert_ids, tokens)).logits


def load_model(path: str | os.PathLike[str]) -> torch.nn.Module:
    """A module in eval mode that maps token ids [B, S] to logits [B, S, V]. It is fp32, on the CPU, and drops no token.

    `path` is a run's folder (its newest whole checkpoint), a checkpoint, a Hugging Face folder or a Hub id.
    """
    return build_model(open_model(os.fspath(path)))


def build_model(stored: TrainedModel | HubModel) -> torch.nn.Module:
    return load_decoder(stored, torch.device("cpu"), torch.float32, _LogitsOnly)


def load_decoder(
    stored: TrainedModel | HubModel, device: torch.device, dtype: torch.dtype, kind: type[Decoder] = Decoder
) -> Decoder:
    """For inference on one device. The routers stay in fp32."""
    stored.check()
    architecture = stored.architecture.for_inference()
    with torch.device("meta"):
        model = kind(architecture, architecture.model.vocab_size or 0)
    for each in described_parameters(model):
        if each.role != "router":
            each.parameter.data = each.parameter.data.to(dtype)
    load_weights(model.to_empty(device=device), stored)
    return model.eval()
