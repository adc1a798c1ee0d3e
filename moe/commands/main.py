"""`moe NAME ...`: finds the subcommand, and turns a user's mistake into a few lines and an exit status."""

import importlib
import signal
import sys
from collections.abc import Sequence

from moe import __version__
from moe.errors import RankFailed, UserError
from moe.training.launch.console import configure_console

COMMANDS = {
    "train": "train a model; takes Hydra overrides",
    "verify": "check a routing, backend and layout against the one-process reference; takes Hydra overrides",
    "plan": "estimate parameters, memory, FLOPs and traffic, and whether they fit; takes Hydra overrides",
    "rehearse": "run one rank of any layout on one device, for its memory, speed and traffic; takes Hydra overrides",
    "prepare": "tokenize a corpus ahead of time; takes Hydra overrides",
    "eval": "score a text with a trained model, and see its experts at work: moe eval RUN data.path=FILES",
    "export": "write a run as a Hugging Face folder: moe export RUN OUT",
    "upcycle": "turn a dense model into an MoE: moe upcycle DENSE OUT --experts E --k K",
    "sample": "generate text with a trained model: moe sample RUN --prompt TEXT",
    "report": "compare the runs of a sweep in a table and a page: moe report SWEEP",
}


def main(arguments: Sequence[str] | None = None) -> None:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if "--version" in (name, *rest):
        print(f"moe-recipes {__version__}")
        return
    if name not in COMMANDS:
        lines = [f"  {command:9}{purpose}" for command, purpose in COMMANDS.items()]
        usage = "\n".join(["Usage: moe COMMAND ..., moe COMMAND --help, and moe --version", *lines])
        if name not in ("-h", "--help"):
            sys.exit(f"Error: moe has no command {name!r}.\n{usage}")
        print(usage)
        return
    configure_console()
    try:
        importlib.import_module(f"moe.commands.{name}").main(rest)
    except (UserError, RankFailed, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)
