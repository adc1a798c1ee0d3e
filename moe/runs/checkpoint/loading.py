"""Reading a checkpoint that any layout wrote. Each piece is read and checked by one rank, which passes it on."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from moe.errors import UserError, require
from moe.parallel.collectives import gather_from_ranks, host_group, on_every_rank, on_first_rank, rank, world_size
from moe.parallel.dtensor import shard_offsets, to_local
from moe.runs.checkpoint.index import Piece, StoredTensor, read_index, read_piece
from moe.runs.manifest import INDEX, MANIFEST, PIECES, DamagedCheckpoint, Progress, read_manifest
from moe.runs.stored_config import check_config


class _Shard(NamedTuple):
    """The part of a tensor that one rank holds."""

    corner: tuple[int, ...]
    shape: tuple[int, ...]


def open_checkpoint(path: Path) -> Progress:
    """Checks all but the tensors, which are checked as they are loaded."""
    manifest = on_first_rank(lambda: read_manifest(path))
    check_config(manifest.progress.config, path / MANIFEST)
    small = (name for name in manifest.files if name not in (INDEX, PIECES) and not name.endswith(".distcp"))
    _verify_files(path, manifest.files, small)
    return manifest.progress


def verify_checkpoint(path: Path) -> Progress:
    """Reads every byte of it, and raises `DamagedCheckpoint` unless all are as they were written."""
    manifest = on_first_rank(lambda: read_manifest(path))
    check_config(manifest.progress.config, path / MANIFEST)
    _verify_files(path, manifest.files, manifest.files)
    return manifest.progress


@torch.no_grad()
def load_checkpoint(path: Path, state: dict[str, Tensor], optional: tuple[str, ...] = ()) -> None:
    """Fills `state` in place, or raises `DamagedCheckpoint`. Names that begin as one of `optional` may be absent."""
    manifest = on_first_rank(lambda: read_manifest(path))
    if PIECES not in manifest.files:
        _verify_files(path, manifest.files, manifest.files)
    index = on_first_rank(lambda: read_index(path, manifest))
    state = {name: tensor for name, tensor in state.items() if name in index or not name.startswith(optional)}
    on_every_rank(lambda: _check_shapes(path, index, state))

    shards = gather_from_ranks({name: _Shard(shard_offsets(t), tuple(to_local(t).shape)) for name, t in state.items()})
    loader = _Loader(path)
    for name in sorted({name for each in shards for name in each}):
        holders = {number: each[name] for number, each in enumerate(shards) if name in each}
        if name in state:
            loader.fill(to_local(state[name]), index[name], holders)
    on_every_rank(loader.check)


class TensorReader:
    """Whole tensors of a checkpoint, one at a time. Unlike the functions here, it needs no other rank."""

    def __init__(self, path: Path) -> None:
        self._path, self._index = path, read_index(path, read_manifest(path))

    def shape(self, name: str) -> torch.Size | None:
        return self._index[name].shape if name in self._index else None

    def read(self, name: str) -> Tensor:
        require(name in self._index, f"Could not load checkpoint {self._path}: it has no {name}.")
        whole = torch.empty(self._index[name].shape)
        everything = _Shard((0,) * whole.ndim, tuple(whole.shape))
        for piece in self._index[name].pieces:
            whole[_overlap(everything, piece)] = read_piece(self._path, piece)
        return whole


class _Loader:
    """A rank that meets a fault goes on with zeros, so that none is left waiting for it, and `check` raises it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._fault: UserError | None = None

    def fill(self, target: Tensor, stored: StoredTensor, holders: dict[int, _Shard]) -> None:
        """Every rank in `holders` calls it together, with its own shard as `target`."""
        own, group = holders[rank()], host_group()
        transfers, arriving = [], []
        for tag, (piece, takers) in enumerate(zip(stored.pieces, _takers(stored.pieces, holders), strict=True)):
            if rank() not in takers:
                continue
            reader = takers[(tag + piece.offset) % len(takers)]  # any that they agree on
            if reader == rank():
                content = self._read(piece, stored.dtype)
                target[_overlap(own, piece)] = content[_overlap(piece, own)]
                for other in set(takers) - {reader}:
                    part = content[_overlap(piece, holders[other])].contiguous()
                    transfers.append(dist.isend(part, other, group, tag))
            else:
                place = _overlap(own, piece)
                part = torch.empty([each.stop - each.start for each in place], dtype=stored.dtype)
                transfers.append(dist.irecv(part, reader, group, tag))
                arriving.append((place, part))
        for transfer in filter(None, transfers):
            transfer.wait()
        for place, part in arriving:
            target[place] = part

    def _read(self, piece: Piece, dtype: torch.dtype) -> Tensor:
        try:
            if self._fault is None:
                return read_piece(self._path, piece).to(dtype)
        except DamagedCheckpoint as error:
            self._fault = error
        except OSError as error:
            self._fault = _unreadable(self._path / piece.file, error)
        return torch.zeros(piece.shape, dtype=dtype)

    def check(self) -> None:
        if self._fault is not None:
            raise self._fault


def _takers(pieces: list[Piece], holders: dict[int, _Shard]) -> list[list[int]]:
    """For each piece, the ranks that hold some of it."""
    ours = np.array([(each.corner, each.shape) for each in holders.values()]).cumsum(1)  # [R, start and end, axes]
    stored = np.array([(each.corner, each.shape) for each in pieces]).cumsum(1)[:, None]
    meet = np.maximum(stored[:, :, 0], ours[:, 0]) < np.minimum(stored[:, :, 1], ours[:, 1])
    ranks = np.array(list(holders))
    return [ranks[row].tolist() for row in meet.all(-1)]


def _overlap(within: Piece | _Shard, other: Piece | _Shard) -> tuple[slice, ...]:
    """What they have in common, as an index into `within`."""
    axes = zip(within.corner, within.shape, other.corner, other.shape, strict=True)
    return tuple(slice(max(0, at - start), min(size, at + length - start)) for start, size, at, length in axes)


def _check_shapes(path: Path, index: dict[str, StoredTensor], state: dict[str, Tensor]) -> None:
    for name, tensor in state.items():
        require(name in index, f"Could not load checkpoint {path}: it has no {name}.")
        require(
            index[name].shape == tensor.shape,
            f"Could not load checkpoint {path}: its {name} is {list(index[name].shape)}, not {list(tensor.shape)}.",
        )


def _verify_files(path: Path, checksums: dict[str, str], names: Iterable[str]) -> None:
    def verify_share() -> None:
        for name in sorted(names)[rank() :: world_size()]:
            try:
                with (path / name).open("rb") as file:
                    checksum = hashlib.file_digest(file, "sha256").hexdigest()
            except OSError as error:
                raise _unreadable(path / name, error) from error
            if checksum != checksums[name]:
                raise DamagedCheckpoint(path, f"{name} fails its checksum")

    on_every_rank(verify_share)


def _unreadable(file: Path, error: OSError) -> UserError:
    """The first rank has seen the file, so this is no damage."""
    return UserError(f"Rank {rank()} cannot read {file}: {error.strerror}. Put it on a disk that every node can read.")
