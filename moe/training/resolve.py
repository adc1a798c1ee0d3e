"""Settling every `auto` against the machine, before a model is built."""

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from moe.config.schema import Config
from moe.errors import require
from moe.experts.activations import Activation
from moe.experts.backend import Workload, choose_backend
from moe.training.launch.ascend import npu_count, resolve_npu_options

log = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_MOST_SUMMANDS = 8  # of a bf16 sum, whose rounding error grows with the root of their number


class _Kind(NamedTuple):
    noun: str
    devices: Callable[[], int]
    collectives: str


_ACCELERATORS = {"cuda": _Kind("GPU", torch.cuda.device_count, "nccl"), "npu": _Kind("NPU", npu_count, "hccl")}


def resolve_device(config: Config) -> Config:
    """`config` with its accelerator and precision decided. Starts no CUDA context, so a launcher may call it."""
    trainer = config.trainer
    accelerator = trainer.accelerator
    if accelerator == "auto":
        accelerator = next((name for name, kind in _ACCELERATORS.items() if kind.devices()), "cpu")
    if accelerator != "cpu":
        noun, count = _ACCELERATORS[accelerator].noun, _ACCELERATORS[accelerator].devices()
        require(count, f"trainer.accelerator={accelerator}, but PyTorch sees no {noun}. Use trainer.accelerator=cpu.")
        require(
            trainer.devices <= count or config.parallel.collectives == "gloo",
            f"trainer.devices={trainer.devices}, but PyTorch sees {count} {noun}(s). Lower it, or let ranks share a "
            "GPU with parallel.collectives=gloo, or use trainer.accelerator=cpu.",
        )
    return replace(config, trainer=trainer.on(accelerator))


def resolve(config: Config) -> Config:
    """`config` with the backend that will run."""
    workload = Workload(
        own_device(config),
        DTYPES[config.trainer.precision],
        Activation(config.moe.activation, config.moe.activation_limit),
        config.model.hidden,
        config.model.expert_width,
    )
    name, reason = choose_backend(config.backend.name, workload)
    log.info(f"Backend: {name} ({reason}), in {config.trainer.precision} on {config.trainer.accelerator}.")
    config = _resolve_step(replace(config, backend=replace(config.backend, name=name)))
    return resolve_npu_options(config, workload.device)


def keeps_working_weights(config: Config) -> bool:
    """Whether the step computes with kept bf16 copies of the weights. `config` has no `auto` left."""
    kind = config.backend.name, config.trainer.precision, config.optim.name
    return kind == ("triton", "bf16", "adamw") and not config.layout.sharded


def sums_in_bf16(config: Config) -> bool:
    few = config.data.global_batch <= _MOST_SUMMANDS * config.micro_batch
    return config.trainer.grad_precision == "bf16" and few and keeps_working_weights(config)


def _resolve_step(config: Config) -> Config:
    """Drops the speed-ups that this run cannot have, so that a recipe that asks for them suits every layout."""
    trainer, needs = config.trainer, "needs one GPU, backend=triton, bf16 and AdamW"
    if trainer.grad_precision == "bf16" and not sums_in_bf16(config):
        few = f"at most {_MOST_SUMMANDS} micro-batches"
        log.info(f"Summing gradients in fp32: trainer.grad_precision=bf16 {needs}, and {few}.")
        trainer = replace(trainer, grad_precision="fp32")
    if trainer.cuda_graph and (not keeps_working_weights(config) or config.balance.needs_global_counts):
        log.info(f"Running without a CUDA graph: trainer.cuda_graph=true {needs}, and no global aux loss.")
        trainer = replace(trainer, cuda_graph=False)
    return replace(config, trainer=trainer)


def collectives_backend(config: Config) -> str:
    if config.trainer.accelerator == "cpu" or config.parallel.collectives == "gloo":
        return "gloo"
    return _ACCELERATORS[config.trainer.accelerator].collectives


def node_devices(config: Config) -> list[torch.device]:
    """The device of each of this node's ranks."""
    ranks, accelerator = range(config.trainer.devices), config.trainer.accelerator
    if accelerator == "cpu":
        return [torch.device("cpu") for _ in ranks]
    count = _ACCELERATORS[accelerator].devices()
    return [torch.device(accelerator, rank % count) for rank in ranks]


def own_device(config: Config) -> torch.device:
    return node_devices(config)[int(os.environ.get("LOCAL_RANK", 0)) if config.trainer.devices > 1 else 0]
