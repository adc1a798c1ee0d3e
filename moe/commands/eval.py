"""`moe eval MODEL data.path=...`"""

import argparse
import functools
import json
import logging
import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

from moe.commands.composition.overrides import quoted
from moe.commands.hydra_app import compose
from moe.config.data import DataConfig
from moe.config.schema import Config
from moe.errors import require
from moe.plugins import add_plugin_flag

log = logging.getLogger(__name__)

DESCRIPTION = """\
Scores all of a text with a stored model, and prints the loss, the bits per byte and the routing's health. It takes the
overrides of `moe train` that choose the data, the device and the layout.

  moe eval RUN data.path=book.txt
  moe eval RUN +data.mix.web.path=web/ +data.mix.code.path=code/ --page experts.html trainer.devices=2"""

_FOR_TRAINING = ("init_from", "resume", "data.val_fraction", "data.max_val_tokens", "data.global_batch")
_LONGEST = 4096  # tokens in a sequence, unless the model was trained here or data.seq_len is typed
_AT_ONCE = 4096  # tokens in a forward pass, unless data.micro_batch is typed
# There are no steps here, but a config must have a global batch that its ranks and micro-batches divide.
_ANY_BATCH = 2**12 * 3**2 * 5 * 7 * 13


def main(arguments: Sequence[str]) -> None:
    options, overrides = _parse(arguments)
    with redirect_stdout(sys.stderr):  # so that stdout has only the results
        config = _configure(options.model, [*overrides, *_plugins(options.plugin)])
    # Imported late, so that `--help` does not wait for torch.
    from moe.evaluate.evaluation import Outputs, evaluate
    from moe.evaluate.results import results_table
    from moe.training.launch.ranks import launch

    if results := launch(functools.partial(evaluate, Outputs(options.experts, options.page)), config):
        print(json.dumps(results, indent=2) if options.json else results_table(results).as_text())
        for path in filter(None, (options.experts, options.page)):
            print(f"Wrote {path}", file=sys.stderr)


def _configure(model: str, overrides: list[str]) -> Config:
    from moe.runs.stored_model import TrainedModel, open_model

    typed = {override.partition("=")[0].lstrip("+") for override in overrides}
    idle = ", ".join(key for key in _FOR_TRAINING if key in typed)
    require(not idle, f"{idle} means nothing to `moe eval`, which scores all of the text with {model}. Leave it out.")
    defaults = [f"data.global_batch={_ANY_BATCH}", "data.long_chats=truncate"]
    sizes = [each for each in overrides if re.fullmatch(r"data\.micro_batch=[1-9]\d*", each)]  # any will do here
    config = compose([*defaults, *(each for each in overrides if each not in sizes), f"init_from={quoted(model)}"])
    require(
        config.parallel.pp == config.parallel.cp == 1,
        "`moe eval` does not support parallel.pp or parallel.cp. Leave them at 1: parallel=fsdp divides the model too.",
    )
    data, stored = config.data, open_model(model)
    require(data.path or data.mix, "`moe eval` needs a text to score. Add data.path=FILES.")
    require(
        stored.tokenizer or "data.tokenizer" in typed,
        f"{model} has no tokenizer.json. Set data.tokenizer to the one that it was trained with.",
    )
    if stored.tokenizer and "data.tokenizer" in typed:
        data = _with_typed_tokenizer(data, stored.tokenizer, model)
    usual = (
        stored.seq_len if isinstance(stored, TrainedModel) else min(config.model.max_positions or _LONGEST, _LONGEST)
    )
    seq_len = data.seq_len if "data.seq_len" in typed else usual
    size = int(sizes[-1].partition("=")[2]) if sizes else data.micro_batch or max(1, _AT_ONCE // seq_len)
    batch = size * config.trainer.world_size
    return replace(config, data=replace(data, seq_len=seq_len, micro_batch=size, global_batch=batch))


def _with_typed_tokenizer(data: DataConfig, stored: str, model: str) -> DataConfig:
    """The stored copy knows whether the model saw a begin-of-text token. The typed one may add a chat template."""
    from moe.data.tokenizer import load_tokenizer

    typed, own = load_tokenizer(data.tokenizer), load_tokenizer(stored)
    if typed.fingerprint != own.fingerprint:
        log.warning(f"data.tokenizer={data.tokenizer} is not the tokenizer of {model}, so the scores may mean nothing.")
    elif not data.has_chats:
        return replace(data, tokenizer=stored)
    return data


def _plugins(names: Sequence[str]) -> list[str]:
    return [f"plugins=[{','.join(map(quoted, names))}]"] if names else []


def _parse(arguments: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        "moe eval", description=DESCRIPTION, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a run's folder, a checkpoint, a Hugging Face folder or a Hub id")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.add_argument("--experts", type=Path, metavar="FILE.parquet", help="write each token's experts")
    parser.add_argument("--page", type=Path, metavar="FILE.html", help="write the text, coloured by expert")
    add_plugin_flag(parser)
    options = parser.parse_intermixed_args(arguments)
    require(
        "=" not in options.model or Path(options.model).exists(),
        f"`moe eval` takes the model first, and got {options.model}. Write: moe eval MODEL data.path=FILES",
    )
    for flag, suffixes in (("experts", (".parquet", ".pq")), ("page", (".html", ".htm"))):
        if (path := getattr(options, flag)) is not None:
            setattr(options, flag, path := path.expanduser().resolve())
            require(path.suffix.lower() in suffixes, f"--{flag} {path} must end in {suffixes[0]}.")
            require(
                path.parent.is_dir() and not path.is_dir(), f"--{flag} {path} must be a file in a folder that exists."
            )
    return options, options.overrides
