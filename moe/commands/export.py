"""`moe export RUN OUT`"""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path

from moe.atomic import replacing
from moe.errors import UserError, require
from moe.plugins import add_plugin_flag, load_plugins

log = logging.getLogger(__name__)


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("moe export", description="Write a model as a folder that transformers opens.")
    parser.add_argument("run", help="a run's folder, a checkpoint, a Hugging Face folder or a Hub id")
    parser.add_argument("out", type=Path, help="a new or empty folder")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="default: as stored")
    add_plugin_flag(parser)
    options = parser.parse_args(arguments)
    load_plugins(options.plugin)
    out = options.out.expanduser().resolve()
    require(not out.exists() or (out.is_dir() and not any(out.iterdir())), f"{out} exists. Name a new or empty folder.")

    # Imported late, so that `--help` does not wait for torch.
    import torch
    from safetensors import SafetensorError

    from moe.data.tokenizer import load_tokenizer
    from moe.hub.writing import write_model
    from moe.runs.stored_model import open_model

    stored = open_model(options.run)
    stored.check()
    tokenizer = None if stored.tokenizer is None else load_tokenizer(stored.tokenizer)
    dtype = options.dtype and getattr(torch, options.dtype)
    try:
        with replacing(out) as partial:
            partial.mkdir(parents=True)
            end_of_text = tokenizer.end_of_text if tokenizer else None
            model_type = write_model(partial, stored.architecture, stored, dtype, end_of_text)
            if tokenizer is not None:
                tokenizer.save(partial, pretrained=True)  # as the source has it
    except (UserError, OSError, SafetensorError) as error:
        raise UserError(f"Cannot export {options.run} to {out}: {error}") from error
    if stored.architecture.moe.capacity_factor is not None:
        log.warning("The model was trained with a capacity limit. transformers has none, and drops no token.")
    log.info(f"Wrote a {model_type} model{'' if tokenizer else ', without a tokenizer as it came,'} to {out}")
