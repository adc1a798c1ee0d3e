"""Deciding every `auto` of a config against this machine and what its parts can do, before a model is built."""

import logging
from collections.abc import Callable
from dataclasses import replace

from moe.config.schema import Config
from moe.experts.activations import Activation
from moe.experts.backend import Workload, choose_backend
from moe.kernels.attention.flash import choose_attention
from moe.model.fp8.transform import warn_if_narrow
from moe.registry import BACKENDS, BIAS_RULES, LOSSES, OPTIMIZERS, SCORES, SELECTIONS
from moe.routing.trial import try_parts
from moe.training.launch.ascend import resolve_npu_options
from moe.training.launch.devices import own_device, resolve_device
from moe.training.precision import DTYPES, foreign_callbacks

log = logging.getLogger(__name__)

_MOST_SUMMANDS = 8  # of a bf16 sum, whose rounding error grows with the root of their number


def unplanned(config: Config) -> Config:
    return replace(config, parallel=config.parallel.plainest())


def resolve(config: Config, fit: Callable[[Config], Config] = unplanned) -> Config:
    """What will run. A speed-up that this run cannot have is dropped, so that one recipe suits every layout.

    `fit` decides the keys of `parallel` that depend on the devices' memory, and may refuse the run.
    """
    config = resolve_device(config)
    trainer = config.trainer
    activation = Activation(config.moe.activation, config.moe.activation_limit)
    sizes = config.model.hidden, config.model.expert_width
    workload = Workload(own_device(config), DTYPES[trainer.precision], activation, *sizes, trainer.precision == "fp8")
    name, reason = choose_backend(config.backend.name, workload)
    log.info(f"Backend: {name} ({reason}), in {trainer.precision} on {trainer.accelerator}.")
    config = replace(config, backend=replace(config.backend, name=name))
    try_parts(config, workload.device)
    config = replace(config, backend=replace(config.backend, attention=choose_attention(config, workload.device)))
    if config.backend.attention == "flash":
        log.info("Attention: FlashAttention-4.")
    if workload.fp8 and config.model.moe_layers:
        warn_if_narrow(*sizes)

    if trainer.grad_precision != "fp32" and (why := _bf16_sums_unsupported_reason(config)):
        log.info(f"Summing gradients in fp32: a sum in bf16 {why}.")
    if not config.trains("router") and config.balance.bias_rate:
        log.info("The router is frozen, so its selection bias stays as it is too.")
    config = fit(replace(config, trainer=replace(trainer, grad_precision=resolve_sums(config))))
    trainer = replace(config.trainer, cuda_graph=_resolve_graph(config, workload))
    return resolve_npu_options(replace(config, trainer=trainer), workload.device)


def resolve_sums(config: Config) -> str:
    """`trainer.grad_precision`, once the device and the backend are known."""
    return "fp32" if config.trainer.grad_precision == "fp32" or _bf16_sums_unsupported_reason(config) else "bf16"


def _bf16_sums_unsupported_reason(config: Config) -> str | None:
    if config.trainer.accelerator != "cuda" or not config.trainer.computes_in_bf16 or config.layout.sharded:
        return "needs one unsharded GPU and trainer.precision=bf16 or fp8"
    if BACKENDS[config.backend.name].oracle:
        return f"would blunt backend={config.backend.name} as an oracle"
    if not OPTIMIZERS[config.optim.name].fused:
        return f"needs an optimizer that reads bf16 gradients, and optim.name={config.optim.name} does not"
    if config.data.global_batch > _MOST_SUMMANDS * config.micro_batch:
        return f"needs at most {_MOST_SUMMANDS} micro-batches"
    return None


def _resolve_graph(config: Config, workload: Workload) -> bool:
    asked = config.trainer.cuda_graph
    if asked is False or (asked == "auto" and workload.device.type != "cuda"):
        return False
    if why := _graph_unsupported_reason(config, workload):
        log.info(f"Running without a CUDA graph: {why}.")
        return False
    if asked == "auto" and (unknown := _not_known_to_be_capturable(config)):
        log.info(
            f"Running without a CUDA graph, in which no Python code of {', '.join(unknown)} would run for a "
            "micro-batch. If that is safe, trainer.cuda_graph=true is faster."
        )
        return False
    if asked == "auto" and _has_collectives(config):
        log.info("Running without a CUDA graph, which would hold NCCL's collectives. trainer.cuda_graph=true tries it.")
        return False
    log.info("Each micro-batch runs as a CUDA graph.")
    return True


def _graph_unsupported_reason(config: Config, workload: Workload) -> str | None:
    parallel = config.parallel
    if workload.device.type != "cuda":
        return "it needs a GPU"
    if parallel.pp > 1:
        return "a pipeline's schedule cannot be recorded"
    if config.layout.sharded and not parallel.keeps_gradients:
        return "a sharded run needs parallel.keep_unsharded=all"
    if config.layout.ep > 1 and parallel.dispatcher == "all_to_all" and not config.moe.pad_to_capacity:
        return "parallel.dispatcher=all_to_all waits for the GPU in every layer"
    if parallel.collectives == "gloo" and _has_collectives(config):
        return "parallel.collectives=gloo goes through the host"
    if not BACKENDS[config.backend.name].capturable(workload):
        return f"backend={config.backend.name} cannot be recorded in {config.trainer.precision} on this GPU"
    if config.debug.detect_anomaly:
        return "debug.detect_anomaly waits for the GPU after every operation"
    return None


def _has_collectives(config: Config) -> bool:
    """Within a micro-batch, once the weights are kept."""
    shares_counts = config.balance.needs_global_counts and config.trainer.world_size > 1
    return config.layout.ep > 1 or config.layout.cp > 1 or shares_counts


def _not_known_to_be_capturable(config: Config) -> list[str]:
    """The user's own code that runs in a micro-batch, or could."""
    parts = {
        f"router.score={config.router.score}": SCORES[config.router.score].capturable,
        f"topk.selection={config.topk.selection}": SELECTIONS[config.topk.selection].capturable,
        f"balance.bias_rule={config.balance.bias_rule}": BIAS_RULES[config.balance.bias_rule].capturable,
        **{f"balance.losses.{name}": LOSSES[name].capturable for name in config.balance.losses},
        **{f"callbacks.{name}": False for name in foreign_callbacks(config)},
    }
    return [name for name, capturable in parts.items() if not capturable]
