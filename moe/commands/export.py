"""`moe export RUN OUT`"""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path

from moe.errors import require
from moe.plugins import add_plugin_flag, load_plugins

log = logging.getLogger(__name__)

DTYPES = ("float32", "bfloat16", "float16")


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("moe export", description="Write a model as a folder that transformers opens.")
    parser.add_argument("run", help="a run's folder, a checkpoint, a Hugging Face folder or a Hub id")
    parser.add_argument("out", type=Path, help="a new or empty folder")
    parser.add_argument("--dtype", choices=DTYPES, help="default: as stored")
    add_plugin_flag(parser)
    options = parser.parse_args(arguments)
    load_plugins(options.plugin)
    out = unused_folder(options.out)

    # Imported late, so that `--help` does not wait for torch.
    import torch

    from moe.data.tokenizer import load_tokenizer
    from moe.hub.reading import HubModel, some
    from moe.hub.writing import embedding_dtype, new_folder, write_model
    from moe.runs.stored_model import open_model

    stored = open_model(options.run)
    tokenizer = None if stored.tokenizer is None else load_tokenizer(stored.tokenizer)
    stored.check()
    architecture, dtype = stored.architecture, options.dtype and getattr(torch, options.dtype)
    if isinstance(stored, HubModel):
        architecture = stored.with_mtp()
        if left := stored.beyond(architecture):
            log.warning(f"Left out of {options.run}, as no whole layer of multi-token prediction: {some(left)}.")
        if stored.files.quantization:
            dtype = dtype or embedding_dtype(stored)
    with new_folder(out, f"export {options.run}") as folder:
        model_type = write_model(folder, architecture, stored, dtype, tokenizer, stored.origin)
    if architecture.moe.capacity_factor is not None:
        log.warning("The model was trained with a capacity limit. transformers has none, and drops no token.")
    log.info(f"Wrote a {model_type} model{'' if tokenizer else ', without a tokenizer as it came,'} to {out}")


def unused_folder(given: Path) -> Path:
    out = given.expanduser().resolve()
    require(not out.exists() or (out.is_dir() and not any(out.iterdir())), f"{out} exists. Name a new or empty folder.")
    return out
