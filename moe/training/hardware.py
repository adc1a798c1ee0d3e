"""Settling every `auto` against the machine, before a model is built."""

import logging
import os
from dataclasses import replace

import torch

from moe.config.errors import require
from moe.config.schema import Config
from moe.experts.activations import Activation
from moe.experts.backend import Workload, choose_backend

log = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def settle_device(config: Config) -> Config:
    """`config` with its accelerator and precision decided. Starts no CUDA context, so a launcher may call it."""
    trainer, gpus = config.trainer, torch.cuda.device_count()
    accelerator = trainer.accelerator if trainer.accelerator != "auto" else "cuda" if gpus else "cpu"
    if accelerator == "cuda":
        require(gpus, "trainer.accelerator=cuda, but PyTorch sees no GPU. Use trainer.accelerator=cpu.")
        require(
            trainer.devices <= gpus or config.parallel.collectives == "gloo",
            f"trainer.devices={trainer.devices}, but PyTorch sees {gpus} GPU(s). Lower it, or let ranks share a GPU "
            "with parallel.collectives=gloo, or use trainer.accelerator=cpu.",
        )
    precision = trainer.precision if trainer.precision != "auto" else "fp32" if accelerator == "cpu" else "bf16"
    return replace(config, trainer=replace(trainer, accelerator=accelerator, precision=precision))


def settle_backend(config: Config) -> Config:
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
    return replace(config, backend=replace(config.backend, name=name))


def node_devices(config: Config) -> list[torch.device]:
    """The device of each of this node's ranks."""
    ranks = range(config.trainer.devices)
    if config.trainer.accelerator == "cpu":
        return [torch.device("cpu") for _ in ranks]
    return [torch.device("cuda", rank % torch.cuda.device_count()) for rank in ranks]


def own_device(config: Config) -> torch.device:
    return node_devices(config)[int(os.environ.get("LOCAL_RANK", 0)) if config.trainer.devices > 1 else 0]
