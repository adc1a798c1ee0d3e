"""What `moe rehearse` prints."""

from moe.config.schema import Config
from moe.plan.plan import make_plan
from moe.plan.rehearsal.rehearsing import Rehearsal
from moe.plan.text import describe_blocks, describe_step, describe_traffic, labelled, size

_OF_A_CLUSTER = """\
  - the network: a collective is a local copy, with no latency, no bandwidth limit and no buffers of its own;
  - waiting for the slowest rank, and ranks that compete for one host's cores;
"""
_OF_ANY_RUN = """\
  - uneven routing: tokens go to experts at random, and a real router is less even;
  - your data and weights: both are random, and no sequence has padding;
  - validation, checkpoints, loggers and callbacks."""


def describe(config: Config, vocab_size: int, rehearsal: Rehearsal) -> str:
    speed, ranks = rehearsal.tokens_per_second, config.trainer.world_size
    holder = "for the whole process" if config.trainer.accelerator == "cpu" else "of tensors"
    plan = make_plan(config, vocab_size)
    estimate = size(plan.memory.total)
    facts = describe_step(config) | {
        "Step": f"{rehearsal.seconds / rehearsal.steps:.3f} s, the mean of {rehearsal.steps}",
        "Ceiling": f"{speed:,.0f} tokens/s per rank" + f", {speed * ranks:,.0f} for all {ranks}" * (ranks > 1),
        "MFU": f"at most {rehearsal.mfu:.1%}" if rehearsal.mfu else "unknown; set trainer.peak_tflops for this device",
        "Memory": f"{size(rehearsal.peak_bytes)} {holder} at the peak; `moe plan` estimates {estimate} of tensors",
    }
    if config.parallel.pp > 1:
        facts["Stage"] = f"{describe_blocks(plan.fullest.decoder.parts)}, without the bubble of {plan.bubble:.0%}"
    left_out = f"The rehearsal leaves out:\n{_OF_A_CLUSTER * (ranks > 1)}{_OF_ANY_RUN}"
    return "\n" + "\n\n".join([labelled(facts), describe_traffic(rehearsal.traffic, rehearsal.steps), left_out])
