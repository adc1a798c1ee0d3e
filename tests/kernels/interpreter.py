"""A process in which Triton interprets its kernels on the CPU. It reads that setting once, when it is imported."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor


def start_interpreter():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_prepare)


def _prepare():
    os.environ.update(TRITON_INTERPRET="1", OMP_NUM_THREADS="1")
    import torch

    torch.use_deterministic_algorithms(True)  # `torch.empty` now hands out NaN, and integers far out of range


def seeded(function, *arguments):
    import torch

    torch.manual_seed(0)
    return function(*arguments)
