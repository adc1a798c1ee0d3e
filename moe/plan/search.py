"""`moe plan --search`: the layouts that fit, ranked by the cost model of docs/planning.md."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from moe.config.layout import divisors
from moe.config.schema import Config
from moe.errors import UserError
from moe.model.stages import frozen_stages
from moe.plan.description import H100_TFLOPS
from moe.plan.plan import Plan, plan_for
from moe.plan.text import size
from moe.runs.stored_config import show

_WITHIN, _BETWEEN = 300e9, 45e9  # bytes a second from one GPU: over NVLink, and over its 400 Gb/s link to other nodes
_RECOMPUTED = {False: 0, "attention": 0.5, "mlp": 0.5, True: 1}  # of the forward pass, which is a third of the FLOPs
_OPEN: dict[str, Any] = {"keep_unsharded": "auto", "dispatcher": "auto", "max_load": None}
_DEEPEST, _SHOWN = 16, 10


class Candidate(NamedTuple):
    overrides: str
    seconds: float  # of a step
    plan: Plan


def search(given: Plan, available: float, mfu: float) -> list[Candidate]:
    """Best first. Each pipeline and division of the experts gets the least sacrifice with which it fits."""
    config, found = given.config, []
    world = config.trainer.world_size
    for pp in (pp for pp in divisors(world) if pp <= _DEEPEST):
        sizes = [ep for ep in divisors(world // pp) if config.moe.num_experts % ep == 0]
        for ep in sizes if config.model.moe_layers else [1]:
            for interleave in (1, 2) if pp > 1 else (1,):
                layout = {"replicate": 1, "pp": pp, "pp_interleave": interleave, "pp_layers": None, "ep": ep}
                plan = _least_sacrifice(given, layout, available)
                if plan and not frozen_stages(plan.config, plan.decoder):
                    found.append(Candidate(_overrides(plan.config), step_seconds(plan, mfu), plan))
    return sorted(found, key=lambda each: each.seconds)


def step_seconds(plan: Plan, mfu: float) -> float:
    config, traffic = plan.config, plan.traffic
    tokens = config.data.global_batch * config.data.seq_len / config.trainer.world_size
    flops = tokens * plan.flops_per_token * (1 + _RECOMPUTED[config.model.recompute] / 3)
    computing = flops / (mfu * (config.trainer.peak_tflops or H100_TFLOPS) * 1e12)
    sending = sum(traffic.within.values()) / _WITHIN + sum(traffic.between.values()) / _BETWEEN
    return (computing + sending) / (1 - plan.bubble)


def describe_search(found: list[Candidate], available: float, source: str) -> str:
    if not found:
        return f"No layout fits {size(available)} ({source}). Add devices, or shorten data.seq_len."
    rows = [
        f"{each.seconds:9.3g} s{size(each.plan.memory.total):>11}{each.plan.bubble:8.0%}  {each.overrides}"
        for each in found[:_SHOWN]
    ]
    return "\n".join(
        [
            f"The best {len(rows)} of {len(found)} layout(s) that fit {size(available)} ({source}). "
            "The times are a model's, and only rank them.",
            f"{'step':>11}{'memory':>11}{'bubble':>8}  overrides",
            *rows,
        ]
    )


def _least_sacrifice(given: Plan, layout: dict[str, Any], available: float) -> Plan | None:
    """It recomputes first, then takes one sequence at a time, and divides sequences only if nothing else fits."""
    for config in _leaner(given.config, layout):
        plans = (
            plan_for(replace(config, model=replace(config.model, recompute=part)), given.decoder, available)
            for part in (True, False, "attention", "mlp")
        )
        if (leanest := next(plans)).fits(available):
            return next((plan for plan in plans if plan.fits(available)), leanest)
    return None


def _leaner(config: Config, layout: dict[str, Any]) -> Iterator[Config]:
    divided = ((1, cp) for cp in divisors(config.model.heads))
    for micro_batch, cp in dict.fromkeys([(config.micro_batch, 1), *divided]):
        try:
            parallel = replace(config.parallel, **layout, **_OPEN, cp=cp)
            yield replace(config, parallel=parallel, data=replace(config.data, micro_batch=micro_batch))
        except UserError:  # the config's own checks say which layouts can work
            continue


def _overrides(config: Config) -> str:
    names = ("replicate", "pp", "pp_interleave", "pp_layers", "ep", "cp", *_OPEN)
    values = {f"parallel.{name}": getattr(config.parallel, name) for name in names}
    values |= {"data.micro_batch": config.micro_batch, "model.recompute": config.model.recompute}
    return " ".join(f"{key}={show(value)}" for key, value in values.items())
