"""`moe plan [--search] [--device-memory GIB] [--mfu SHARE] [overrides]`"""

import argparse
import math
from collections.abc import Sequence

from moe.commands.hydra_app import compose
from moe.errors import require

DESCRIPTION = """\
Prints a run's parameters, FLOPs, duration, checkpoint size, traffic and memory per device, and whether it fits. It
allocates nothing and needs none of the devices. Without an accelerator here it plans for GPUs, unless
trainer.accelerator says otherwise.

  moe plan recipe=glm45_355b
  moe plan recipe=qwen3_30b trainer.num_nodes=1 --device-memory 140
  moe plan --search recipe=glm45_air trainer.num_nodes=16"""


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        usage="moe plan [--search] [--device-memory GIB] [--mfu SHARE] [overrides], with the overrides of `moe train`",
        description=DESCRIPTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--search", action="store_true", help="list the layouts of these devices that fit, best first")
    parser.add_argument(
        "--device-memory", type=float, metavar="GIB", help="of one device; by default this machine's, or 80"
    )
    parser.add_argument(
        "--mfu", type=float, default=0.3, metavar="SHARE", help="of the peak rate, for the duration; 0.3 by default"
    )
    options, overrides = parser.parse_known_args(arguments)
    given = options.device_memory
    require(given is None or 0 < given < math.inf, f"--device-memory {given} must be a number of GiB above 0.")
    require(0.001 <= options.mfu <= 1, f"--mfu {options.mfu:g} must be a share from 0.001 to 1, such as 0.3.")
    config = compose(overrides, any_layout=options.search)
    # Imported late, so that `--help` and config errors do not wait for torch and Lightning.
    from moe.data.tokenizer import vocab_size_of
    from moe.plan.description import describe
    from moe.plan.plan import default_memory, make_plan
    from moe.plan.search import describe_search, search
    from moe.plan.text import GIB

    available, source = default_memory(config) if given is None else (given * GIB, "--device-memory")
    plan = make_plan(config, config.model.vocab_size or vocab_size_of(config.data), available)
    if options.search:
        print(describe_search(search(plan, available, options.mfu), available, source))
    else:
        print(describe(plan, available, source, options.mfu))
