"""A run's plan: its size, memory, arithmetic, traffic and checkpoints, and whether it fits."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import NamedTuple

import torch

from moe.config.layout import ParallelConfig
from moe.config.schema import Config
from moe.model.decoder import Decoder
from moe.model.flops import flops_per_token
from moe.model.lora.adapters import base_names
from moe.plan.devices import device_memory, host_memory
from moe.plan.dispatch import all_gather_pays, rows_per_peer
from moe.plan.memory import Memory, peak_memory
from moe.plan.messages import step_traffic
from moe.plan.shards import Unit, units_of
from moe.plan.stages import bubble, held_by_each
from moe.plan.text import GIB
from moe.plan.traffic import Traffic
from moe.training.building import outline_decoder
from moe.training.launch.devices import present_accelerator
from moe.training.precision import DTYPES
from moe.training.resolve import resolve_sums

_DEFAULT_MEMORY = 80 * GIB
_USABLE = 0.9  # of a device; the rest is for its context, the collectives' buffers and the allocator's gaps
_MAX_LOAD = 2.0
_AUTO_BACKENDS = {
    ("cuda", "bf16"): "triton",
    ("cuda", "fp8"): "triton",
    ("cpu", "fp8"): "reference",
    ("npu", "bf16"): "npu",
    ("npu", "fp32"): "npu",
}


class Checkpoint(NamedTuple):
    """Bytes."""

    on_disk: int
    staged: int  # in one rank's host memory, from which it is written in the background


class Place(NamedTuple):
    """The first of the ranks that hold the same blocks."""

    number: int  # in the pipeline
    decoder: Decoder
    units: Sequence[Unit]
    memory: Memory


@dataclass(frozen=True)
class Plan:
    config: Config  # with no `auto` left
    decoder: Decoder  # whole, and on the meta device
    places: Sequence[Place]

    @property
    def fullest(self) -> Place:
        return max(self.places, key=lambda place: place.memory.total)

    @property
    def memory(self) -> Memory:
        return self.fullest.memory

    def fits(self, available: float) -> bool:
        return _fits(self.memory, available)

    @property
    def params_total(self) -> int:
        return self.decoder.parameter_counts()[0]

    @property
    def params_active(self) -> int:
        """Without the embedding and the head."""
        return self.decoder.parameter_counts()[1]

    @property
    def flops_per_token(self) -> float:
        """Forward and backward, without recomputation."""
        return flops_per_token(self.config, self.decoder)

    @property
    def dispatch_bytes(self) -> float:
        """What `perf/dispatch_bytes` logs."""
        config = self.config
        passes = config.data.global_batch // config.micro_batch * config.layout.cp * len(config.model.moe_layers)
        rows = passes * (config.layout.ep - 1) * rows_per_peer(config)
        return rows * config.model.hidden * DTYPES[config.trainer.precision].itemsize

    @property
    def traffic(self) -> Traffic:
        """Of the fullest rank."""
        place = self.fullest
        return step_traffic(self.config, place.number, place.decoder, place.units)

    @property
    def bubble(self) -> float:
        return bubble(self.config, self.decoder)

    @property
    def checkpoint(self) -> Checkpoint:
        """Of the parameters and their moments. A LoRA run names the base that it started from, and saves none of it."""
        config, whole, staged = self.config, {}, Counter[int]()
        has_base = config.lora.rank is not None and config.init_from is not None
        left_out = base_names(self.decoder, config.lora) if has_base else set()
        held = ((place.number, each) for place in self.places for unit in place.units for each in unit.parameters)
        for number, each in held:
            if (name := each.described.name) not in left_out:
                parameter = each.described.parameter
                item = parameter.itemsize + 4 * each.moments * (config.trainer.checkpoint == "full")
                whole[name] = item * parameter.numel()  # once, though two places may hold the embedding
                staged[number] += item * each.size
        return Checkpoint(sum(whole.values()), max(staged.values()))


def make_plan(config: Config, vocab_size: int, available: float = _DEFAULT_MEMORY) -> Plan:
    """For any hardware, present or not. `available` is the bytes of a device."""
    config = assume_hardware(config)
    return plan_for(config, outline_decoder(config, vocab_size), available)


def plan_for(config: Config, decoder: Decoder, available: float) -> Plan:
    """Decides those of `parallel`, the only `auto`s that `config` may have. Any layout shares a `decoder`."""
    held = held_by_each(config, decoder)
    *faster, leanest = (replace(config, parallel=parallel) for parallel in _fastest_first(config))
    for chosen in faster:
        places = list(takewhile(lambda place: _fits(place.memory, available), _places(chosen, held)))
        if len(places) == len(held):
            return Plan(chosen, decoder, places)
    return Plan(leanest, decoder, list(_places(leanest, held)))


def _fastest_first(config: Config) -> Iterator[ParallelConfig]:
    """What its `auto`s may become. The last needs the least memory."""
    asked = config.parallel
    # With one micro-batch there is little to save, and FSDP2 hides its collectives behind the passes.
    is_open = asked.keep_unsharded == "auto" and config.layout.sharded and config.micro_batches > 1
    for keep in ("all", "weights", "none") if is_open and asked.chunks == 1 else (asked.plainest().keep_unsharded,):
        if asked.dispatcher == "auto" and asked.max_load is None and all_gather_pays(config):
            bound = _MAX_LOAD if config.layout.ep > _MAX_LOAD else None
            yield replace(asked, keep_unsharded=keep, dispatcher="all_gather", max_load=bound)
        yield replace(asked.plainest(), keep_unsharded=keep)


def decided(config: Config, vocab_size: int) -> Config:
    """For `resolve`, where one rank speaks for all and nothing is refused."""
    return replace(config, parallel=make_plan(config, vocab_size, default_memory(config)[0]).config.parallel)


def _places(config: Config, held: Sequence[Decoder]) -> Iterator[Place]:
    for number, decoder in enumerate(held):
        units = units_of(config, decoder)
        yield Place(number, decoder, units, peak_memory(config, number, decoder, units))


def _fits(memory: Memory, available: float) -> bool:
    return memory.total <= _USABLE * available


def default_memory(config: Config) -> tuple[float, str]:
    """The bytes that each rank may use, and where that figure is from."""
    if config.trainer.accelerator == "cpu":
        return host_memory() / config.trainer.devices, "a rank's share of this machine's RAM"
    present = present_accelerator()
    if present != "cpu" and config.trainer.accelerator in ("auto", present):
        return device_memory(torch.device(present, 0)), f"this machine's {present} device"
    return _DEFAULT_MEMORY, "assumed; --device-memory GIB names another"


def assume_hardware(config: Config) -> Config:
    """Every `auto` as this machine's accelerator would resolve it, or a GPU where there is none."""
    accelerator, backend = config.trainer.accelerator, config.backend.name
    if accelerator == "auto":
        accelerator = "npu" if present_accelerator() == "npu" else "cuda"
    trainer = config.trainer.on(accelerator)
    if backend == "auto":
        backend = _AUTO_BACKENDS.get((accelerator, trainer.precision), "grouped_mm")
    config = replace(config, trainer=trainer, backend=replace(config.backend, name=backend))
    return replace(config, trainer=replace(trainer, grad_precision=resolve_sums(config)))
