"""`moe export RUN OUT [--adapter]`"""

import argparse
import datetime
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from moe.errors import UserError, require
from moe.plugins import add_plugin_flag, load_plugins

if TYPE_CHECKING:
    import torch

    from moe.data.tokenizer import Tokenizer
    from moe.hub.origin import Origin
    from moe.hub.reading import HubModel
    from moe.runs.stored_model import TrainedModel

log = logging.getLogger(__name__)

DTYPES = ("float32", "bfloat16", "float16")


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("moe export", description="Write a model as a folder that transformers opens.")
    parser.add_argument("run", help="a run's folder, a checkpoint, a Hugging Face folder or a Hub id")
    parser.add_argument("out", type=Path, help="a new or empty folder")
    parser.add_argument("--dtype", choices=DTYPES, help="default: as stored, and float32 for a LoRA run")
    parser.add_argument("--adapter", action="store_true", help="of a LoRA run: only its adapters, as PEFT loads them")
    add_plugin_flag(parser)
    options = parser.parse_args(arguments)
    load_plugins(options.plugin)
    out = unused_folder(options.out)

    # Imported late, so that `--help` does not wait for torch.
    import torch

    from moe.data.tokenizer import load_tokenizer
    from moe.runs.stored_model import open_model

    stored = open_model(options.run)
    tokenizer = None if stored.tokenizer is None else load_tokenizer(stored.tokenizer)
    write = _export_adapter if options.adapter else _export_model
    write(options.run, stored, tokenizer, out, options.dtype and getattr(torch, options.dtype))
    if stored.architecture.moe.capacity_factor is not None:
        log.warning("The model was trained with a capacity limit. transformers has none, and drops no token.")


def _export_model(
    run: str, stored: "TrainedModel | HubModel", tokenizer: "Tokenizer | None", out: Path, dtype: "torch.dtype | None"
) -> None:
    from moe.hub.reading import HubModel, some
    from moe.hub.writing import embedding_dtype, new_folder, write_model

    stored.check()
    architecture = stored.architecture
    if isinstance(stored, HubModel):
        architecture = stored.with_mtp()
        if left := stored.beyond(architecture):
            log.warning(f"Left out of {run}, as no whole layer of multi-token prediction: {some(left)}.")
        if stored.files.quantization:
            dtype = dtype or embedding_dtype(stored)
    with new_folder(out, f"export {run}") as folder:
        model_type = write_model(folder, architecture, stored, dtype, tokenizer, _origin(run, stored, tokenizer))
    log.info(f"Wrote a {model_type} model{'' if tokenizer else ', without a tokenizer as it came,'} to {out}")


def _export_adapter(
    run: str, stored: "TrainedModel | HubModel", tokenizer: "Tokenizer | None", out: Path, dtype: "torch.dtype | None"
) -> None:
    """It reads nothing of the base."""
    from moe.hub.adapter import write_adapter
    from moe.hub.writing import new_folder
    from moe.runs.paths import is_checkpoint
    from moe.runs.stored_model import TrainedModel

    if not isinstance(stored, TrainedModel) or stored.lora.rank is None:
        raise UserError(f"{run} holds no adapters, as only a run with lora.rank does. Leave out --adapter.")
    if (base := stored.checkpoint.progress.base) is None:
        raise UserError(f"The adapters of {run} fit only the random weights that it began with. Leave out --adapter.")
    name = None if is_checkpoint(Path(base["location"])) else base["location"]
    with new_folder(out, f"export {run}") as folder:
        write_adapter(
            folder, stored.architecture, stored.lora, stored.checkpoint, dtype, stored.origin.model_type, name
        )
        if tokenizer is not None:
            tokenizer.save(folder, pretrained=True)
        _origin(run, stored, tokenizer).export(folder, tokenizer.end_of_text if tokenizer else None)
    fits = name or f"the model that `moe export {base['location']} OUT` writes"
    log.info(f"Wrote the adapters to {out}. PEFT loads them onto {fits}")


def _origin(run: str, stored: "TrainedModel | HubModel", tokenizer: "Tokenizer | None") -> "Origin":
    """A run on chats has taught the model to end its turn as the template does."""
    from moe.data.chat.template import ChatTemplate
    from moe.runs.stored_model import TrainedModel

    if tokenizer is None or not isinstance(stored, TrainedModel) or not stored.saw_chats:
        return stored.origin
    return stored.origin.for_chats(tokenizer, ChatTemplate(tokenizer, run, datetime.date.today().isoformat()).ends)


def unused_folder(given: Path) -> Path:
    out = given.expanduser().resolve()
    require(not out.exists() or (out.is_dir() and not any(out.iterdir())), f"{out} exists. Name a new or empty folder.")
    return out
