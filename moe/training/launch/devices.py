"""This machine's devices, and which of them each rank takes. Nothing here starts a CUDA context."""

import os
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import NamedTuple

import torch

from moe.config.schema import Config
from moe.errors import require
from moe.training.launch.ascend import npu_count
from moe.training.launch.environment import sees_only_its_own_gpus


class _Kind(NamedTuple):
    noun: str
    devices: Callable[[], int]
    collectives: str


_ACCELERATORS = {"cuda": _Kind("GPU", torch.cuda.device_count, "nccl"), "npu": _Kind("NPU", npu_count, "hccl")}


def present_accelerator() -> str:
    return next((name for name, kind in _ACCELERATORS.items() if kind.devices()), "cpu")


def count_devices(accelerator: str) -> int:
    """What `trainer.devices=auto` means: a rank for each device of that kind, and one where there are none."""
    kind = _ACCELERATORS.get(present_accelerator() if accelerator == "auto" else accelerator)
    return max(1, kind.devices()) if kind else 1


def resolve_device(config: Config) -> Config:
    """`config` with its accelerator and precision decided."""
    trainer = config.trainer
    accelerator = present_accelerator() if trainer.accelerator == "auto" else trainer.accelerator
    if accelerator != "cpu":
        noun, count = _ACCELERATORS[accelerator].noun, _ACCELERATORS[accelerator].devices()
        require(count, f"trainer.accelerator={accelerator}, but PyTorch sees no {noun}. Use trainer.accelerator=cpu.")
        require(
            trainer.devices <= count or config.parallel.collectives == "gloo" or sees_only_its_own_gpus(),
            f"trainer.devices={trainer.devices}, but PyTorch sees {count} {noun}(s). Lower it, or let ranks share a "
            "GPU with parallel.collectives=gloo, or use trainer.accelerator=cpu.",
        )
    return replace(config, trainer=trainer.on(accelerator))


def collectives_backend(config: Config) -> str:
    if config.trainer.accelerator == "cpu" or config.parallel.collectives == "gloo":
        return "gloo"
    return _ACCELERATORS[config.trainer.accelerator].collectives


def collectives_timeout(config: Config) -> timedelta:
    """Later than `parallel.timeout`, so that the ranks write their stacks before a collective ends them."""
    return timedelta(seconds=config.parallel.timeout_seconds, minutes=10)


def node_devices(config: Config) -> list[torch.device]:
    """The device of each of this node's ranks."""
    ranks, accelerator = range(config.trainer.devices), config.trainer.accelerator
    if accelerator == "cpu":
        return [torch.device("cpu") for _ in ranks]
    count = _ACCELERATORS[accelerator].devices()
    if count < len(ranks) and sees_only_its_own_gpus():  # this rank's is number 0, and it never uses the others'
        return [torch.device(accelerator, (rank - int(os.environ["LOCAL_RANK"])) % len(ranks)) for rank in ranks]
    return [torch.device(accelerator, rank % count) for rank in ranks]


def own_device(config: Config) -> torch.device:
    return node_devices(config)[int(os.environ.get("LOCAL_RANK", 0)) if config.trainer.devices > 1 else 0]
