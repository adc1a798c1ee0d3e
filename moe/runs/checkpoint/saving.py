"""Writing a checkpoint in the background. It gets its name only once every rank's share is whole and on disk."""

import copy
import hashlib
import json
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan

from moe import atomic
from moe.errors import UserError, require
from moe.parallel.collectives import host_group, on_every_rank, on_first_rank, rank, world_size
from moe.runs.checkpoint.staging import Staging
from moe.runs.manifest import PIECES, Manifest, Progress

_CHANNEL = "saving"
_BLOCK = 1 << 22
_Span = tuple[str, int, int]  # a file, an offset and a length

warnings.filterwarnings("ignore", message="torch.distributed is .*assuming the intent is to save in a single")


class BackgroundSaver:
    """One save at a time. Its thread makes no call to a device, and has its own channel to the other ranks."""

    def __init__(self) -> None:
        self.staging = Staging()
        self._save: _Save | None = None
        self._outcome: Future[None] = Future()

    def start(
        self,
        path: Path,
        state: dict[str, Tensor],
        progress: Progress,
        add_files: Callable[[Path], None] = lambda folder: None,
        then: Callable[[], None] = lambda: None,
        wait: bool = False,
    ) -> None:
        """Returns once `state` is copied. The first rank calls `add_files` before publishing, and `then` after."""
        self.wait()
        host_group(_CHANNEL)
        plan = create_default_local_save_plan(state, rank() == 0)
        shards = self.staging.copy(state, changes=not wait)
        self._save = _Save(path, plan, shards, copy.deepcopy(progress), add_files, then, threading.Event())
        self._outcome = Future()
        # A daemon, since it may be left waiting for a rank that has died.
        threading.Thread(target=self._save.run, args=[self._outcome], name="checkpoint", daemon=True).start()
        if wait:
            self.wait()

    @property
    def failed(self) -> bool:
        return self._outcome.done() and self._outcome.exception() is not None

    def wait(self) -> None:
        """Raises the error of a save that failed, the same on every rank."""
        if self._save is not None:
            self._outcome.exception()
            self._save = None
            self._outcome.result()

    def abandon(self) -> None:
        """Stops a save that is under way, and removes what it has written."""
        if self._save is not None:
            self._save.abandoned.set()
            self._outcome.exception()
            self._save = None


def save_checkpoint(path: Path, state: dict[str, Tensor], progress: Progress) -> None:
    BackgroundSaver().start(path, state, progress, wait=True)


@dataclass
class _Save:
    path: Path
    plan: dcp.SavePlan
    shards: dict[str, Tensor]
    progress: Progress
    add_files: Callable[[Path], None]
    then: Callable[[], None]
    abandoned: threading.Event

    def run(self, outcome: Future[None]) -> None:
        try:
            on_every_rank(self._require_finite_weights, _CHANNEL)
            self._write()
            on_first_rank(self.then, _CHANNEL)
        except BaseException as error:  # PyTorch's CheckpointException is no Exception
            outcome.set_exception(error)
        else:
            outcome.set_result(None)

    def _require_finite_weights(self) -> None:
        """The step's own guard sees the loss and the gradients, and not what the update makes of them."""
        for name, shard in self.shards.items():
            if name.startswith("model.") and shard.numel() and shard.is_floating_point():
                require(
                    torch.stack(shard.aminmax()).isfinite().all(),
                    f"Training diverged at step {self.progress.step}: {name} is not finite after the update. Nothing "
                    "of this step was saved.\nLower optim.lr or raise optim.warmup_steps.",
                )

    def _write(self) -> None:
        partial = on_first_rank(lambda: atomic.partial_path(self.path), _CHANNEL)
        try:
            on_first_rank(lambda: partial.mkdir(parents=True), _CHANNEL)
            writer = _Writer(partial, per_thread_copy_ahead=0)  # copying ahead would use a CUDA stream
            group = host_group(_CHANNEL)
            dcp.save({}, storage_writer=writer, planner=_Planner(self), process_group=group, no_dist=world_size() == 1)
            shares = on_every_rank(lambda: self._checksums(partial, writer.spans), _CHANNEL)
            on_first_rank(lambda: self._publish(partial, shares), _CHANNEL)
        except (OSError, dcp.CheckpointException) as error:
            raise UserError(
                f"Could not write checkpoint {self.path}: {_root_cause(error)}\n"
                "Earlier checkpoints are intact. Make room on that disk, or make it writable."
            ) from error
        finally:
            if rank() == 0:
                atomic.discard(partial)

    def _checksums(self, folder: Path, pieces: list[_Span]) -> tuple[dict[_Span, str], dict[_Span, str]]:
        """Of this rank's files and of the pieces in them, as they are read back."""
        files = [(name, 0, (folder / name).stat().st_size) for name in {name for name, _, _ in pieces}]
        with ThreadPoolExecutor(1) as pool:
            whole = pool.submit(lambda: {span: self._checksum(folder, span) for span in files})
            parts = {span: self._checksum(folder, span) for span in pieces}
            return whole.result(), parts

    def _checksum(self, folder: Path, span: _Span) -> str:
        name, offset, length = span
        digest = hashlib.sha256()
        with (folder / name).open("rb") as file:
            file.seek(offset)
            for done in range(0, length, _BLOCK):
                self.go_on()
                digest.update(file.read(min(_BLOCK, length - done)))
        return digest.hexdigest()

    def _publish(self, partial: Path, shares: list[tuple[dict[_Span, str], dict[_Span, str]]]) -> None:
        files: dict[_Span, str] = {}
        pieces: dict[str, dict[int, str]] = {}
        for number, (whole, parts) in enumerate(shares):
            for name, _, size in whole:
                require(
                    (partial / name).is_file() and (partial / name).stat().st_size == size,
                    f"Could not write checkpoint {self.path}: the first rank does not see what rank {number} wrote.\n"
                    "Earlier checkpoints are intact. Keep the folder on a disk that every node shares.",
                )
            files |= whole
            for (name, offset, _), checksum in parts.items():
                pieces.setdefault(name, {})[offset] = checksum
        (partial / PIECES).write_text(json.dumps(pieces))
        self.add_files(partial)
        for file in partial.rglob("*"):
            if file.is_file() and (name := str(file.relative_to(partial))) not in pieces:
                span = name, 0, file.stat().st_size
                files[span] = self._checksum(partial, span)
        checksums = {name: checksum for (name, _, _), checksum in sorted(files.items())}
        Manifest(self.progress, checksums, {name: size for name, _, size in sorted(files) if name in pieces}).write(
            partial
        )
        atomic.publish(partial, self.path)

    def go_on(self) -> None:
        if self.abandoned.is_set():
            raise CancelledError


class _Planner(dcp.DefaultSavePlanner):
    """Writes the host's copies by the plan that was made of the live tensors."""

    def __init__(self, save: _Save) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._save = save

    def create_local_plan(self) -> dcp.SavePlan:
        self.plan = self._save.plan
        return self.plan

    def lookup_object(self, index: Any) -> Tensor:
        self._save.go_on()
        return self._save.shards[index.fqn]


class _Writer(dcp.FileSystemWriter):
    spans: list[_Span]  # of the pieces that this rank wrote

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        results = super().write_data(plan, planner)
        places = (result.storage_data for result in results.wait())
        self.spans = [(place.relative_path, place.offset, place.length) for place in places]
        return results


def _root_cause(error: BaseException) -> BaseException:
    if isinstance(error, dcp.CheckpointException):
        error = next(iter(error.failures.values()))[0]
    while not isinstance(error, OSError) and error.__context__ is not None:
        error = error.__context__
    return error
