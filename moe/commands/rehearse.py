"""`moe rehearse [--steps N] [--warmup N] [overrides]`"""

import argparse
from collections.abc import Sequence

from moe.commands.hydra_app import compose
from moe.errors import require
from moe.training.launch.environment import launched_ranks

DESCRIPTION = """\
Trains the fullest rank of any layout for a few steps, alone on one device, with a local copy for each collective.
Prints its peak memory, a ceiling on its speed, and the bytes that it would send. It reads no data and writes nothing.

  moe rehearse recipe=qwen3_30b data.global_batch=128
  moe rehearse parallel=ep trainer.devices=8 trainer.num_nodes=2 parallel.ep=8"""


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        usage="moe rehearse [--steps N] [--warmup N] [overrides], with the overrides of `moe train`",
        description=DESCRIPTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--steps", type=int, default=3, metavar="N", help="optimizer steps to measure; 3 by default")
    parser.add_argument("--warmup", type=int, default=3, metavar="N", help="steps before those; 3 by default")
    options, overrides = parser.parse_known_args(arguments)
    require(options.steps > 0, f"--steps {options.steps} must be 1 or more.")
    require(options.warmup >= 0, f"--warmup {options.warmup} must be 0 or more.")
    require(
        not launched_ranks(),
        "moe rehearse is one process. Run it without torchrun or srun, and set trainer.devices and trainer.num_nodes.",
    )
    config = compose(overrides)
    # Imported late, so that `--help` and config errors do not wait for torch and Lightning.
    from moe.data.tokenizer import vocab_size_of
    from moe.plan.rehearsal.rehearsing import rehearse, resolve_alone
    from moe.plan.rehearsal.summary import describe

    vocab_size = config.model.vocab_size or vocab_size_of(config.data)
    config = resolve_alone(config, vocab_size)
    print(describe(config, vocab_size, rehearse(config, vocab_size, options.warmup, options.steps)))
