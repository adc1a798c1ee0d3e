"""What several test files share."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

from moe.commands.main import main

ROOT = Path(__file__).resolve().parents[1]

# A run of a few milliseconds per step.
SMALL = [
    "recipe=smoke",
    "logger=none",
    "trainer.accelerator=cpu",
    "moe.num_experts=16",
    "model.hidden=32",
    "model.expert_width=16",
    "data.seq_len=16",
    "data.max_val_tokens=200",
]


def relative_error(actual, expected):
    """By norm, so that an all-zero result fails however small the values are. NaN passes no bound."""
    actual, expected = (torch.as_tensor(each, dtype=torch.float64).detach().cpu() for each in (actual, expected))
    assert actual.shape == expected.shape
    difference = (actual - expected).norm()
    return 0.0 if difference == 0 else (difference / expected.norm()).item()


def assert_close(actual, expected, tolerance=1e-5):
    """Of two tensors, or two dictionaries of them."""
    if not isinstance(expected, dict):
        actual, expected = {"value": actual}, {"value": expected}
    assert actual.keys() == expected.keys()
    errors = {name: relative_error(actual[name], expected[name]) for name in expected}
    beyond = {name: error for name, error in errors.items() if not error <= tolerance}
    assert not beyond, beyond


def train(folder, *overrides):
    """`moe train` in this process. Returns the logged rows."""
    main(["train", *SMALL, f"hydra.run.dir={folder}", *overrides])
    return read_rows(folder)


def read_rows(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def read_summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def without_timing(rows):
    return [{name: value for name, value in row.items() if not name.startswith("perf/")} for row in rows]


def start(*arguments, program=(ROOT / "train.py",), env=None, **options):
    """`python train.py` in a process group of its own, with both its outputs on `stdout`."""
    return subprocess.Popen(
        [sys.executable, *program, *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])} | (env or {}),
        **options,
    )


def wait_for(condition, seconds, pause=0.1):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(pause)


def finish(process, status=0):
    output = process.communicate(timeout=300)[0]
    assert process.returncode == status, output
    return output
