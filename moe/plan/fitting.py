"""Holding a run against its devices' memory before the model is built, and what would make it fit."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from moe.config.schema import Config
from moe.data.tokenizer import vocab_size_of
from moe.errors import UserError
from moe.parallel.collectives import gather_from_ranks, on_every_rank
from moe.plan.devices import rank_memory
from moe.plan.plan import Plan, make_plan, plan_for
from moe.plan.text import describe_choices, describe_memory, size
from moe.runs.stored_config import show
from moe.training.resolve import unplanned

log = logging.getLogger(__name__)

_CERTAIN = 0.6  # of the estimate beyond the state; compilation or a leaner kernel may save the rest
_WORTHWHILE = 0.99  # of the estimate, which a remedy must get below


def check_stages(config: Config) -> None:
    """Refuses a pipeline with a frozen stage before any rank starts. Outlining the model finds it."""
    if config.parallel.pp > 1 and (config.optim.freeze or config.lora.rank is not None):
        make_plan(config, config.model.vocab_size or vocab_size_of(config.data))


def fitted(config: Config) -> Config:
    """Decides the `auto`s of `parallel`, and refuses a run that plainly cannot fit. A close call may try.

    It is for `resolve`. The ranks call it together, and the smallest device decides for all.
    """
    if not config.trainer.check_memory and not config.layout.sharded:
        return unplanned(config)
    available = min(gather_from_ranks(rank_memory(config)))
    vocab_size = config.model.vocab_size or on_every_rank(lambda: vocab_size_of(config.data))[0]
    plan = make_plan(config, vocab_size, available)
    memory, chosen = plan.memory, plan.config.parallel
    if config.trainer.check_memory and memory.state + _CERTAIN * max(0, memory.total - memory.state) > available:
        raise UserError(
            f"This run cannot fit: each rank has {size(available)} of {config.trainer.accelerator.upper()} memory.\n"
            f"{describe_memory(memory)}\n{advice(plan)}\n"
            "`moe plan` with the same overrides tries a change in seconds. trainer.check_memory=false trains anyway."
        )
    if config.layout.sharded and chosen != config.parallel:
        log.info(f"Taking {describe_choices(plan.config)}, for about {size(memory.total)} of {size(available)}.")
    return replace(config, parallel=chosen)


def advice(plan: Plan) -> str:
    """The settings that would lower the estimate, each on its own."""
    totals = {}
    for key, value in _remedies(plan.config):
        group, name = key.split(".")
        changed: Any = {group: replace(getattr(plan.config, group), **{name: value})}
        totals[f"{key}={show(value)}"] = plan_for(replace(plan.config, **changed), plan.decoder, 0).memory.total
    lines = [
        f"  {override:36}{size(total):>13}"
        for override, total in sorted(totals.items(), key=lambda item: item[1])
        if total < _WORTHWHILE * plan.memory.total
    ]
    more = "the weights and their optimizer need more devices (trainer.devices, trainer.num_nodes) or a smaller model."
    more += " `moe plan --search` tries other layouts." * (plan.config.trainer.world_size > 1)
    return "\n".join(
        ["Each of these lowers the estimate, to:", *lines, f"Beyond that, {more}"] if lines else [more.capitalize()]
    )


def _remedies(config: Config) -> Iterator[tuple[str, Any]]:
    yield "data.micro_batch", 1
    yield from (("model.recompute", part) for part in ("attention", "mlp", True))
    if config.layout.sharded and config.parallel.chunks == 1:
        yield "parallel.prefetch", False
        yield from (("parallel.keep_unsharded", keep) for keep in ("weights", "none"))
    if config.parallel.dispatcher == "all_gather":
        yield "parallel.max_load", 1.5
