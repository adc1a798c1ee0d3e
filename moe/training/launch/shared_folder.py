"""Checking that the ranks write to one disk."""

import socket
import time
from pathlib import Path

from moe.atomic import discard, partial_path
from moe.errors import require
from moe.parallel.collectives import gather_from_ranks, on_first_rank, rank, world_size
from moe.runs.files import writing

_TRIES, _PAUSE_SECONDS = 10, 0.5  # a network disk may take a moment to show another node's file


def require_shared(folder: Path) -> None:
    """Every rank must see a file that the first makes there."""
    if world_size() == 1:
        return
    probe = on_first_rank(lambda: _make_probe(folder))
    blind = [each for each in gather_from_ranks(None if _appears(probe) else _whoami()) if each]
    on_first_rank(lambda: discard(probe))
    require(
        not blind,
        f"{folder} is not the same folder for {', '.join(blind[:4])}{' and others' if blind[4:] else ''} as for the "
        "first rank, so no checkpoint would be whole. Set hydra.run.dir to a folder on a disk that every node shares.",
    )


def _make_probe(folder: Path) -> Path:
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        (probe := partial_path(folder / "probe")).touch()
    return probe


def _appears(probe: Path) -> bool:
    for _ in range(_TRIES):
        if probe.exists():
            return True
        time.sleep(_PAUSE_SECONDS)
    return False


def _whoami() -> str:
    return f"rank {rank()} on {socket.gethostname()}"
