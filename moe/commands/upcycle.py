"""`moe upcycle DENSE OUT --experts E --k K`"""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path

from moe.commands.export import DTYPES, unused_folder

log = logging.getLogger(__name__)


def main(arguments: Sequence[str]) -> None:
    options = _parser().parse_args(arguments)
    out = unused_folder(options.out)

    # Imported late, so that `--help` does not wait for torch.
    import torch

    from moe.data.tokenizer import load_tokenizer
    from moe.hub.families import write_config
    from moe.hub.upcycling import UpcycledWeights, Upcycling
    from moe.hub.writing import embedding_dtype, new_folder, write_model
    from moe.runs.stored_model import open_model

    how = Upcycling(options.experts, options.k, options.granularity, options.redraw, options.seed)
    dense = open_model(options.dense)
    with new_folder(out, f"upcycle {options.dense}") as folder:
        architecture = how.architecture(dense.architecture)
        write_config(architecture)  # so that a refusal does not wait for the weights
        tokenizer = None if dense.tokenizer is None else load_tokenizer(dense.tokenizer)
        dense.check()
        # The down matrices are multiplied by the granularity, which only a power of two does without rounding.
        exact = embedding_dtype(dense) if how.granularity.bit_count() == 1 else torch.float32
        dtype = getattr(torch, options.dtype) if options.dtype else exact
        weights = UpcycledWeights(dense, architecture, how, dtype)
        model_type = write_model(folder, architecture, weights, dtype, tokenizer, dense.origin)
    log.info(
        f"Wrote a {model_type} model with {how.experts} experts of width {architecture.model.expert_width} to {out}"
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "moe upcycle", description="Turn a dense model into an MoE that computes the same function."
    )
    parser.add_argument("dense", help="a dense model: a Hub id, a Hugging Face folder, a run's folder or a checkpoint")
    parser.add_argument("out", type=Path, help="a new or empty folder, which transformers and init_from open")
    parser.add_argument("--experts", type=int, required=True, metavar="E", help="the experts in each layer")
    parser.add_argument("--k", type=int, required=True, metavar="K", help="the experts that each token uses")
    parser.add_argument(
        "--granularity", type=int, default=1, metavar="G", help="cut the MLP into G experts, which divides E and K"
    )
    parser.add_argument(
        "--redraw",
        type=float,
        default=0.0,
        metavar="SHARE",
        help="draw this share of each expert anew, from 0 to 1, which changes the function; default: 0",
    )
    parser.add_argument("--seed", type=int, default=0, help="of the router and of what is redrawn; default: 0")
    parser.add_argument("--dtype", choices=DTYPES, help="default: as stored, or float32 if G is no power of two")
    return parser
