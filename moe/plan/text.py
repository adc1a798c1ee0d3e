"""Sizes and tables, as `moe plan` and `moe rehearse` print them."""

from collections.abc import Sequence

from moe.config.schema import Config
from moe.plan.dispatch import micro_tokens
from moe.plan.memory import Memory
from moe.plan.traffic import KINDS, Traffic

GIB = 2**30
_UNITS = {"TiB": 2**40, "GiB": GIB, "MiB": 2**20}


def size(count: float) -> str:
    name, unit = next(((name, unit) for name, unit in _UNITS.items() if count >= unit), ("KiB", 2**10))
    return f"{count / unit:,.1f} {name}"


def labelled(facts: dict[str, str]) -> str:
    return "\n".join(f"{label:12}{fact}" for label, fact in facts.items())


def describe_step(config: Config) -> dict[str, str]:
    trainer, data = config.trainer, config.data
    return {
        "Layout": f"{trainer.num_nodes} node(s) x {trainer.devices} {trainer.accelerator} device(s): {config.layout}",
        **({"Sharding": describe_choices(config)} if config.layout.sharded else {}),
        "Compute": f"{trainer.precision}, backend={config.backend.name}, optim={config.optim.name}",
        "Batch": f"{data.global_batch * data.seq_len:,} tokens per step; each rank accumulates "
        f"{config.micro_batches} micro-batch(es) of {micro_tokens(config):,}",
    }


def describe_choices(config: Config) -> str:
    """The keys of `parallel` that a plan may decide, where they matter."""
    names = ["keep_unsharded", *["dispatcher", "max_load"] * (config.layout.ep > 1)]
    values = {name: getattr(config.parallel, name) for name in names}
    return " ".join(f"parallel.{name}={value}" for name, value in values.items() if value is not None)


def describe_blocks(parts: Sequence[range]) -> str:
    return "block(s) " + ", ".join(f"{part[0]} to {part[-1]}" if len(part) > 1 else f"{part[0]}" for part in parts)


def describe_memory(memory: Memory) -> str:
    parts = {name: count for name, count in memory.parts.items() if count} | {"total": memory.total}
    lines = [f"  {name:18}{size(count):>13}" for name, count in parts.items()]
    return "\n".join([f"Estimated memory per device at its peak, {memory.moment}:", *lines])


def describe_traffic(traffic: Traffic, steps: int = 1) -> str:
    rows = [
        f"  {kind:18}{traffic.calls[kind] / steps:9,.0f}"
        f"{size(traffic.within[kind] / steps):>17}{size(traffic.between[kind] / steps):>16}"
        for kind in KINDS
        if traffic.calls[kind]
    ]
    heading = f"{'One rank sends per step':24}{'calls':>5}{'within its node':>17}{'to other nodes':>16}"
    return "\n".join([heading, *rows]) if rows else "A lone rank sends nothing."
