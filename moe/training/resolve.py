"""Settling every `auto` against the machine, before a model is built."""

import logging
from dataclasses import replace

import torch

from moe.config.schema import Config
from moe.experts.activations import Activation
from moe.experts.backend import Workload, choose_backend
from moe.training.launch.ascend import resolve_npu_options
from moe.training.launch.devices import own_device

log = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_MOST_SUMMANDS = 8  # of a bf16 sum, whose rounding error grows with the root of their number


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
    if trainer.cuda_graph == "auto":
        trainer = replace(trainer, cuda_graph=False)
    if trainer.cuda_graph and (not keeps_working_weights(config) or config.balance.needs_global_counts):
        log.info(f"Running without a CUDA graph: trainer.cuda_graph=true {needs}, and no global aux loss.")
        trainer = replace(trainer, cuda_graph=False)
    return replace(config, trainer=trainer)
