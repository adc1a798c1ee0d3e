"""One checkpoint: PyTorch's distributed checkpoint of tensors, and a manifest with checksums. See docs/checkpoints.md.

Every rank calls each public function together.
"""

import functools
import hashlib
import json
import pickle
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from moe import atomic
from moe.errors import UserError, require
from moe.parallel.collectives import on_every_rank, on_first_rank, rank, world_size

FORMAT_VERSION = 2
MANIFEST, CALLBACKS = "manifest.json", "callbacks.pt"

warnings.filterwarnings("ignore", message="torch.distributed is .*assuming the intent is to (save|load) in a single")


class DamagedCheckpoint(UserError):
    def __str__(self) -> str:
        return f"Checkpoint {self.args[0]} is damaged: {self.args[1]}."


@dataclass(frozen=True)
class Progress:
    """What a checkpoint holds besides tensors. With the config, `step` fixes the position in the data."""

    step: int
    config: dict[str, Any]
    data_fingerprint: str
    wandb_id: str
    schedule: dict[str, Any] | None = None  # the scheduler's state; version 1 has none
    data: dict[str, Any] | None = None  # the data module's; version 1 has none


def random_state(device: torch.device) -> dict[str, Tensor]:
    """Of this rank's generators."""
    state = {f"rng.{rank()}.cpu": torch.get_rng_state()}
    if device.type != "cpu":
        state[f"rng.{rank()}.{device.type}"] = torch.get_device_module(device).get_rng_state(device)
    return state


def restore_random_state(path: Path, device: torch.device) -> None:
    """A rank or a kind of device that the saving run lacked keeps the state that the seed gave it."""
    saved = TensorReader(path)
    state = {name: now for name, now in random_state(device).items() if saved.shape(name) == now.shape}
    load_checkpoint(path, state)
    for name, tensor in state.items():
        if name.endswith(".cpu"):
            torch.set_rng_state(tensor)
        else:
            torch.get_device_module(device).set_rng_state(tensor, device)


def save_checkpoint(
    path: Path, state: dict[str, Tensor], progress: Progress, add_files: Callable[[Path], None] | None = None
) -> None:
    """`path` appears only once the checkpoint is whole and on disk."""
    partial = on_first_rank(lambda: atomic.partial_path(path))
    try:
        on_first_rank(lambda: partial.mkdir(parents=True))
        dcp.save(state, storage_writer=dcp.FileSystemWriter(partial), no_dist=not dist.is_initialized())
        if add_files is not None:
            on_first_rank(lambda: add_files(partial))
        checksums = _checksums(partial, on_first_rank(lambda: sorted(file.name for file in partial.iterdir())))
        manifest = {"format_version": FORMAT_VERSION, **asdict(progress), "files": checksums}

        def publish() -> None:
            (partial / MANIFEST).write_text(json.dumps(manifest | {"checksum": _digest(manifest)}, indent=2) + "\n")
            atomic.publish(partial, path)

        on_first_rank(publish)
    except (OSError, dcp.CheckpointException) as error:
        on_first_rank(lambda: atomic.discard(partial))
        raise UserError(
            f"Could not write checkpoint {path}: {_root_cause(error)}\n"
            "Earlier checkpoints are intact. Make room on that disk, then continue with resume=."
        ) from error


def verify_checkpoint(path: Path) -> Progress:
    """Reads every byte of it, and raises `DamagedCheckpoint` unless all are as they were written."""
    manifest = on_first_rank(lambda: _read_manifest(path))
    for name, checksum in _checksums(path, sorted(manifest["files"])).items():
        if checksum != manifest["files"][name]:
            raise DamagedCheckpoint(path, f"{name} {'fails its checksum' if checksum else 'is missing'}")
    return Progress(**{field.name: manifest[field.name] for field in fields(Progress) if field.name in manifest})


def load_checkpoint(path: Path, state: dict[str, Tensor]) -> None:
    """Fills `state` in place, from a checkpoint that `verify_checkpoint` has passed and that any layout wrote."""
    _load(state, _TensorsOnlyReader(path), alone=not dist.is_initialized())


def read_callback_states(path: Path) -> dict[str, Any]:
    """By each callback's `state_key`. They hold tensors and plain values only."""
    if not (path / CALLBACKS).is_file():
        return {}
    try:
        return torch.load(path / CALLBACKS, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(f"{path / CALLBACKS} holds more than tensors and plain values, and is not loaded.") from error


class TensorReader:
    """Whole tensors of a verified checkpoint, one at a time. Unlike the functions here, it needs no other rank."""

    def __init__(self, path: Path) -> None:
        self._reader = _TensorsOnlyReader(path)

    def shape(self, name: str) -> torch.Size | None:
        return getattr(self._reader.read_metadata().state_dict_metadata.get(name), "size", None)

    def read(self, name: str) -> Tensor:
        state = {name: torch.empty(self.shape(name) or ())}
        _load(state, self._reader, alone=True)
        return state[name]


def _load(state: dict[str, Tensor], reader: "_TensorsOnlyReader", alone: bool) -> None:
    try:
        dcp.load(state, storage_reader=reader, no_dist=alone)
    except dcp.CheckpointException as error:
        raise UserError(f"Could not load checkpoint {reader.path}: {_root_cause(error)}") from error


def _read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        version = manifest["format_version"]
        whole = manifest.pop("checksum") == _digest(manifest)
    except FileNotFoundError:
        raise DamagedCheckpoint(path, f"{MANIFEST} is missing") from None
    except (ValueError, KeyError, TypeError):
        raise DamagedCheckpoint(path, f"{MANIFEST} cannot be read") from None
    require(
        not isinstance(version, int) or version <= FORMAT_VERSION,
        f"Checkpoint {path} has format version {version}, and we read up to {FORMAT_VERSION}. Upgrade moe-recipes.",
    )
    if not whole:
        raise DamagedCheckpoint(path, f"{MANIFEST} fails its checksum")
    return manifest


def _digest(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def _checksums(folder: Path, names: list[str]) -> dict[str, str | None]:
    """SHA-256 of each file, None for a missing one. The ranks share the reading."""

    def checksum(name: str) -> str | None:
        if not (folder / name).is_file():
            return None
        with (folder / name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    shares = on_every_rank(lambda: {name: checksum(name) for name in names[rank() :: world_size()]})
    return {name: value for share in shares for name, value in share.items()}


def _root_cause(error: BaseException) -> BaseException:
    if isinstance(error, dcp.CheckpointException):
        error = next(iter(error.failures.values()))[0]
    while not isinstance(error, OSError) and error.__context__ is not None:
        error = error.__context__
    return error


class _TensorsOnlyReader(dcp.FileSystemReader):
    """PyTorch's reader unpickles its index, and any entry that is no tensor, without restraint."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._index

    @functools.cached_property
    def _index(self) -> dcp.Metadata:
        with Path(self.path, ".metadata").open("rb") as file:
            return _IndexUnpickler(file).load()


class _IndexUnpickler(pickle.Unpickler):
    _ALLOWED = frozenset(
        [
            *(
                ("torch.distributed.checkpoint.metadata", name)
                for name in (
                    "Metadata",
                    "MetadataIndex",
                    "StorageMeta",
                    "TensorStorageMetadata",
                    "ChunkStorageMetadata",
                    "TensorProperties",
                    "_MEM_FORMAT_ENCODING",
                )
            ),
            ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
            ("torch.serialization", "_get_layout"),
            ("torch", "Size"),
            *(("torch", name) for name, value in vars(torch).items() if isinstance(value, torch.dtype)),
        ]
    )

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib") and name == "PosixPath":  # where it was saved; its module varies with Python
            return Path
        if (module, name) not in self._ALLOWED:
            raise UserError(f"The checkpoint's index asks for {module}.{name}, which no checkpoint of ours holds.")
        return super().find_class(module, name)
