"""`moe plan [--device-memory GIB] [overrides]`"""

import argparse
import math
from collections.abc import Sequence

from moe.commands.hydra_app import compose
from moe.errors import require

DESCRIPTION = """\
Prints a run's parameters, memory per device, FLOPs and dispatch traffic, and whether it fits. It allocates nothing and
needs none of the devices. Without an accelerator here it plans for GPUs, unless trainer.accelerator says otherwise.

  moe plan recipe=glm45_355b
  moe plan recipe=qwen3_30b trainer.num_nodes=1 --device-memory 140"""


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        usage="moe plan [--device-memory GIB] [overrides], with the overrides of `moe train`",
        description=DESCRIPTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--device-memory", type=float, metavar="GIB", help="of one device; by default this machine's, or 80"
    )
    options, overrides = parser.parse_known_args(arguments)
    given = options.device_memory
    require(given is None or 0 < given < math.inf, f"--device-memory {given} must be a number of GiB above 0.")
    config = compose(overrides)
    # Imported late, so that `--help` and config errors do not wait for torch and Lightning.
    from moe.data.tokenizer import vocab_size_of
    from moe.plan.plan import GIB, default_memory, describe, make_plan

    plan = make_plan(config, config.model.vocab_size or vocab_size_of(config.data))
    available, source = default_memory(config) if given is None else (given * GIB, "--device-memory")
    print(describe(plan, available, source))
