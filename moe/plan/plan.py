"""A run's plan: its size, memory, arithmetic and traffic, and whether it fits."""

from dataclasses import dataclass, replace

import torch

from moe.config.schema import Config
from moe.data.tokenizer import vocab_size_of
from moe.errors import UserError
from moe.model.flops import flops_per_token
from moe.plan.devices import device_memory, host_memory, rank_memory
from moe.plan.dispatch import micro_tokens, rows_per_peer
from moe.plan.memory import Memory, peak_memory
from moe.training.building import outline_decoder
from moe.training.launch.devices import present_accelerator
from moe.training.precision import DTYPES
from moe.training.resolve import resolve_sums

GIB = 2**30
_DEFAULT_MEMORY = 80 * GIB
_USABLE = 0.9  # of a device; the rest is for its context, the collectives' buffers and the allocator's gaps
_CERTAIN = 0.6  # of the estimate beyond the state; compilation or a leaner kernel may save the rest
_AUTO_BACKENDS = {("cuda", "bf16"): "triton", ("npu", "bf16"): "npu", ("npu", "fp32"): "npu"}
_REMEDY = (
    "Lower data.micro_batch or set model.recompute=true for the activations and logits. For the rest, shard over more "
    "devices (trainer.devices, trainer.num_nodes, parallel=ep) or choose a smaller model."
)


@dataclass(frozen=True)
class Plan:
    config: Config  # with no `auto` left
    params_total: int
    params_active: int  # without the embedding and the head
    memory: Memory
    flops_per_token: float  # forward and backward, without recomputation
    dispatch_bytes: float  # what `perf/dispatch_bytes` logs

    def fits(self, available: float) -> bool:
        return self.memory.total <= _USABLE * available


def make_plan(config: Config, vocab_size: int) -> Plan:
    """For any hardware, present or not."""
    config = _assume_hardware(config)
    model, data = config.model, config.data
    decoder = outline_decoder(config, vocab_size)
    total, active = decoder.parameter_counts()
    passes = data.global_batch // config.micro_batch * len(decoder.moe_layers())
    rows = passes * (config.layout.ep - 1) * rows_per_peer(config)
    traffic = rows * model.hidden * DTYPES[config.trainer.precision].itemsize
    return Plan(config, total, active, peak_memory(config, decoder), flops_per_token(config, decoder), traffic)


def require_fits(config: Config) -> None:
    """Refuses a run that plainly cannot fit this rank's device. A close call may try. `config` has no `auto` left."""
    vocab_size = config.model.vocab_size or vocab_size_of(config.data)
    memory, available = make_plan(config, vocab_size).memory, rank_memory(config)
    if memory.state + _CERTAIN * max(0, memory.total - memory.state) > available:
        raise UserError(
            f"This run cannot fit: each rank has {_size(available)} of {config.trainer.accelerator.upper()} memory.\n"
            f"{_describe_memory(memory)}\n{_REMEDY}\n`moe plan` with the same overrides tries a change in seconds."
        )


def default_memory(config: Config) -> tuple[float, str]:
    """The bytes that each rank may use, and where that figure is from."""
    if config.trainer.accelerator == "cpu":
        return host_memory() / config.trainer.devices, "a rank's share of this machine's RAM"
    present = present_accelerator()
    if present != "cpu" and config.trainer.accelerator in ("auto", present):
        return device_memory(torch.device(present, 0)), f"this machine's {present} device"
    return _DEFAULT_MEMORY, "assumed; --device-memory GIB names another"


def describe(plan: Plan, available: float, source: str) -> str:
    config, trainer, total = plan.config, plan.config.trainer, plan.memory.total
    step_tokens = config.data.global_batch * config.data.seq_len
    verdict = "Fits" if plan.fits(available) else "May not fit" if total <= available else "Does not fit"
    traffic = f"{_size(plan.dispatch_bytes)} per step to the experts, over all ranks; 4 times that with the way back"
    facts = {
        "Parameters": f"{plan.params_total:,} total, {plan.params_active:,} active (without embedding and head)",
        "Layout": f"{trainer.num_nodes} node(s) x {trainer.devices} {trainer.accelerator} device(s): {config.layout}",
        "Compute": f"{trainer.precision}, backend={config.backend.name}, optim={config.optim.name}",
        "Batch": f"{step_tokens:,} tokens per step, {micro_tokens(config):,} per micro-batch on each rank",
        "FLOPs": f"{plan.flops_per_token:.3g} per token, {plan.flops_per_token * step_tokens:.3g} per step",
        "Dispatch": f"{traffic} and backward" if config.layout.ep > 1 else "none: no expert parallelism",
    }
    return "\n".join(
        [
            *(f"{label:12}{fact}" for label, fact in facts.items()),
            f"\n{_describe_memory(plan.memory)}\n",
            f"{verdict}: {total / available:.0%} of {_size(available)} ({source}).",
            *([] if plan.fits(available) else [_REMEDY]),
        ]
    )


def _describe_memory(memory: Memory) -> str:
    parts = {name: size for name, size in memory.parts.items() if size} | {"total": memory.total}
    lines = [f"  {name:18}{_size(size):>13}" for name, size in parts.items()]
    return "\n".join([f"Estimated memory per device at its peak, {memory.moment}:", *lines])


def _size(size: float) -> str:
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{size / 2**20:,.1f} MiB"


def _assume_hardware(config: Config) -> Config:
    """Every `auto` as this machine's accelerator would resolve it, or a GPU where there is none."""
    accelerator, backend = config.trainer.accelerator, config.backend.name
    if accelerator == "auto":
        accelerator = "npu" if present_accelerator() == "npu" else "cuda"
    trainer = config.trainer.on(accelerator)
    if backend == "auto":
        backend = _AUTO_BACKENDS.get((accelerator, trainer.precision), "grouped_mm")
    config = replace(config, trainer=trainer, backend=replace(config.backend, name=backend))
    return replace(config, trainer=replace(trainer, grad_precision=resolve_sums(config)))
