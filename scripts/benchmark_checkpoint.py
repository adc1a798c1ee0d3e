"""How long a save stalls training: in the background, and then synchronously, as the first release saved.

  python scripts/benchmark_checkpoint.py recipe=glm45_2b

It trains on one device, and times what the loop waits for at the end of a step. The background saves are dropped after
a few steps unless --finish is given, so that the disk holds one checkpoint at most.
"""

import argparse
import hashlib
import itertools
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from lightning import Trainer

from moe import atomic
from moe.commands.hydra_app import compose
from moe.config.schema import Config
from moe.runs.description import Description
from moe.runs.folder import RunFolder
from moe.runs.manifest import Progress
from moe.runs.state import training_state
from moe.training.callbacks.checkpointer import Checkpointer
from moe.training.data import open_data
from moe.training.internals import StepCallback
from moe.training.launch.console import configure_console
from moe.training.module import LanguageModel
from moe.training.resolve import resolve
from moe.training.strategy import build_trainer

STEPS = 4  # in each phase
LONG_RUN = ["trainer.max_steps=1000000", "trainer.checkpoint_every=1000000", "trainer.val_every=null"]


class Timer(StepCallback):
    """Goes through `phases` one step at a time."""

    def __init__(self, checkpointer: Checkpointer, finish: bool) -> None:
        self.checkpointer, self.finish = checkpointer, finish
        self.script: Any = None

    def on_step_end(self, trainer: Trainer, module: Any) -> None:
        self.script = self.script or self.phases(trainer, module)
        trainer.should_stop = next(self.script, True)

    def phases(self, trainer: Trainer, module: Any) -> Any:
        def now() -> float:
            torch.get_device_module(module.device).synchronize(module.device)
            return time.perf_counter()

        def steps(label: str, going_on: Any = lambda: False) -> Any:
            times = [now()]
            while len(times) <= STEPS or going_on():
                yield False
                times.append(now())
            each = [after - before for before, after in itertools.pairwise(times)]
            print(f"{label}: {statistics.median(each):.3f} s a step, over {len(each)} in {sum(each):.1f} s", flush=True)

        saver, stalls = self.checkpointer.saver, []
        state = training_state(module.decoder, trainer.optimizers[0])
        print(f"A checkpoint has {sum(tensor.nbytes for tensor in state.values()) / 1e9:.2f} GB.", flush=True)
        yield from steps("While the host's buffers are allocated", lambda: not saver.staging.reserved.done())
        yield from steps("With no save under way")
        for label in ("first", "second"):
            start = now()
            self.checkpointer.save(trainer, module, is_last=False)
            stalls.append(now() - start)
            print(f"The {label} background save stalls training for {stalls[-1]:.2f} s.", flush=True)
            yield from steps("While it is written")
            if self.finish:
                saver.wait()
                print(f"It was whole after {now() - start:.1f} s.", flush=True)
            saver.abandon()

        start = now()
        save_synchronously(self.checkpointer.folder.path / "synchronous", state, start)
        stall = now() - start
        print(f"A synchronous save stalls training for {stall:.2f} s. The longer background stall is ", end="")
        print(f"{max(stalls) / stall:.1%} of that.", flush=True)


def save_synchronously(path: Path, state: dict[str, torch.Tensor], start: float) -> None:
    with atomic.replacing(path) as partial:
        dcp.save(state, storage_writer=dcp.FileSystemWriter(partial), no_dist=True)
        print(f"A synchronous save has written after {time.perf_counter() - start:.2f} s, and now hashes.", flush=True)
        for written in partial.iterdir():
            with written.open("rb") as file:
                hashlib.file_digest(file, "sha256")


def measure(config: Config, folder: RunFolder, finish: bool) -> None:
    data = open_data(config, None)
    folder.open(Description(None, [], None, {}), None)
    checkpointer = Checkpointer(config, folder, Progress(0, {}, "", ""), None)
    trainer = build_trainer(config, [checkpointer, Timer(checkpointer, finish)])
    with checkpointer.saving():
        trainer.fit(LanguageModel(config, data.vocab_size), datamodule=data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    parser.add_argument("--finish", action="store_true", help="let each background save finish, and time that too")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    configure_console()
    config = resolve(compose([*options.overrides, *LONG_RUN, "trainer.keep_checkpoints=1"]))
    with tempfile.TemporaryDirectory(prefix="moe-checkpoints-", dir=options.folder) as scratch:
        measure(config, RunFolder(Path(scratch)), options.finish)


if __name__ == "__main__":
    main()
