"""Where each tensor lies in a checkpoint's files. A piece is the part of one tensor that one rank wrote."""

import hashlib
import io
import json
import pickle
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe.errors import UserError
from moe.runs.manifest import INDEX, PIECES, DamagedCheckpoint, Manifest


class Piece(NamedTuple):
    corner: tuple[int, ...]  # where it begins in the whole tensor
    shape: tuple[int, ...]
    file: str
    offset: int
    length: int
    checksum: str | None  # version 1 has those of whole files only


class StoredTensor(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    pieces: list[Piece]


def read_index(path: Path, manifest: Manifest) -> dict[str, StoredTensor]:
    """Not through PyTorch's reader, which unpickles the index, and any entry that is no tensor, without restraint."""

    def checked(name: str) -> bytes:
        content = (path / name).read_bytes()
        if hashlib.sha256(content).hexdigest() != manifest.files[name]:
            raise DamagedCheckpoint(path, f"{name} fails its checksum")
        return content

    try:
        index = _IndexUnpickler(io.BytesIO(checked(INDEX))).load()
        checksums = json.loads(checked(PIECES)) if PIECES in manifest.files else None
        places = {(key.fqn, tuple(key.offset)): place for key, place in index.storage_data.items()}

        def piece(name: str, chunk: Any) -> Piece:
            place = places[name, tuple(chunk.offsets)]
            if place.relative_path not in manifest.files:
                raise DamagedCheckpoint(path, f"{INDEX} names a file that is not the checkpoint's")
            checksum = checksums and checksums[place.relative_path][str(place.offset)]
            span = place.relative_path, int(place.offset), int(place.length)
            return Piece(tuple(chunk.offsets), tuple(chunk.sizes), *span, checksum)

        return {
            name: StoredTensor(each.size, each.properties.dtype, [piece(name, chunk) for chunk in each.chunks])
            for name, each in index.state_dict_metadata.items()
        }
    except (pickle.UnpicklingError, json.JSONDecodeError, EOFError, AttributeError, LookupError, TypeError) as error:
        raise DamagedCheckpoint(path, f"{INDEX} or {PIECES} cannot be read") from error


def read_piece(path: Path, piece: Piece) -> Tensor:
    with (path / piece.file).open("rb", buffering=64) as file:  # the usual buffer would read past a small piece
        file.seek(piece.offset)
        content = file.read(piece.length)
    if piece.checksum is not None and hashlib.sha256(content).hexdigest() != piece.checksum:
        raise DamagedCheckpoint(path, f"{piece.file} fails its checksum")
    try:
        tensor = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError):
        tensor = None
    if not isinstance(tensor, Tensor) or tensor.shape != piece.shape:
        raise DamagedCheckpoint(path, f"{piece.file} does not hold the tensors that {INDEX} lists")
    return tensor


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
