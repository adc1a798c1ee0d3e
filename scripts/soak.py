"""Kills a two-rank run with SIGKILL at seeded random moments, and repeats the same command until it is finished.

Its last checkpoint's tensors and its metrics.jsonl must equal an uninterrupted run's bit for bit, apart from the
timings (perf/*). It needs Linux. Overrides after the options reach both runs.

  python scripts/soak.py --kills 30
"""

import argparse
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

RUN = (
    "recipe=smoke logger=none trainer.accelerator=cpu trainer.devices=2 parallel=ep moe.num_experts=16 model.hidden=32 "
    "model.expert_width=16 data.seq_len=16 data.max_val_tokens=200 trainer.checkpoint_every=2 trainer.val_every=5 "
    "resume=auto"
)
MOMENTS = ("in a save", "in a step", "in a save", "while resuming", "in a step", "while starting")
VICTIMS = ("every process", "one rank", "every process", "the launcher")
STEPS_A_KILL = 12  # more than an attempt gets through, so that the run is never finished early


def group_of(leader: int) -> dict[int, bytes]:
    """The live processes of its group, with their command lines."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            state, _, group = (process / "stat").read_text().rpartition(")")[2].split()[:3]
            if int(group) == leader and state != "Z":
                found[int(process.name)] = (process / "cmdline").read_bytes()
    return found


def start(folder: Path, overrides: list[str]) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "moe", "train", *RUN.split(), *overrides, f"hydra.run.dir={folder}"]
    with folder.with_suffix(".log").open("wb") as log:
        return subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)


def finish(folder: Path, overrides: list[str]) -> None:
    if start(folder, overrides).wait():
        sys.exit(f"The run failed:\n{folder.with_suffix('.log').read_text()}")


def kill_once(folder: Path, overrides: list[str], moment: str, victim: str, dice: random.Random) -> bool:
    """Whether it left a half-written checkpoint."""
    process, log = start(folder, overrides), folder.with_suffix(".log")
    steps, delay, which = dice.randint(2, 7), dice.random(), dice.randrange(2)

    def wait_for(condition: Callable[[], object]) -> None:
        while not condition():
            if process.poll() is not None:
                sys.exit(f"The run ended before its kill:\n{log.read_text()}")
            time.sleep(0.002)

    def partials() -> list[Path]:
        return list(folder.glob("checkpoints/.step-*.partial"))

    try:
        if moment == "while starting":
            time.sleep(5 * delay)
        elif moment == "while resuming":
            wait_for(lambda: "Data: " in log.read_text())
            time.sleep(0.3 * delay)
        else:
            wait_for(lambda: log.read_text().count("\nstep ") >= steps)
            wait_for(lambda: moment == "in a step" or partials())
            time.sleep(0.1 * delay)
        ranks = sorted(pid for pid, command in group_of(process.pid).items() if b"spawn_main" in command)
        if victim == "every process" or moment == "while starting":
            os.killpg(process.pid, signal.SIGKILL)
        else:
            os.kill(process.pid if victim == "the launcher" else ranks[which], signal.SIGKILL)
        process.wait()
        while group_of(process.pid):  # the others must end by themselves
            time.sleep(0.05)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    return bool(partials())


def results(folder: Path) -> tuple[list[dict[str, float]], dict[str, bytes]]:
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    tensors = {file.name: file.read_bytes() for file in max(folder.glob("checkpoints/step-*")).glob("*.distcp")}
    return [{name: value for name, value in row.items() if not name.startswith("perf/")} for row in rows], tensors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    overrides = [f"trainer.max_steps={STEPS_A_KILL * options.kills}", *options.overrides]
    dice, tally = random.Random(options.seed), Counter[bool]()
    with tempfile.TemporaryDirectory(prefix="moe-soak-") as scratch:
        killed, unharmed = Path(scratch, "killed"), Path(scratch, "unharmed")
        for number in range(options.kills):
            moment = MOMENTS[number % len(MOMENTS)]
            victim = "every process" if moment == "while starting" else dice.choice(VICTIMS)
            tally[kill_once(killed, overrides, moment, victim, dice)] += 1
            newest = max((path.name for path in killed.glob("checkpoints/step-*")), default="none")
            print(f"Kill {number + 1}: {victim}, {moment}. The newest checkpoint: {newest}.", flush=True)
        finish(killed, overrides)
        finish(unharmed, overrides)
        (rows, tensors), (expected_rows, expected_tensors) = results(killed), results(unharmed)
        if rows != expected_rows or tensors != expected_tensors:
            sys.exit(f"MISMATCH. Equal rows: {rows == expected_rows}. Equal tensors: {tensors == expected_tensors}.")
        print(
            f"After {options.kills} kills, {tally[True]} of which found or left a half-written checkpoint, {len(rows)} "
            f"rows and {sum(map(len, tensors.values())):,} bytes of tensors equal the uninterrupted run's."
        )


if __name__ == "__main__":
    main()
