"""One pass of a stored model over all of a corpus, as every rank runs it."""

import contextlib
import logging
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from moe.atomic import write_text
from moe.config.schema import Config
from moe.data.corpus import Corpus, load_for_scoring
from moe.data.stream import TokenStream
from moe.data.summary import describe_packing
from moe.errors import require
from moe.evaluate.page import Sample, render_page
from moe.evaluate.results import results_of
from moe.evaluate.routed import Routed, parquet_written, routed_rows
from moe.model.decoder import Decoder
from moe.parallel.collectives import gather_from_ranks, on_every_rank, on_first_rank, rank
from moe.parallel.meshes import build_meshes
from moe.runs.stored_model import open_model
from moe.training.building import materialize, outline_decoder
from moe.training.data import load_on_ranks
from moe.training.launch.devices import own_device
from moe.training.resolve import resolve
from moe.training.scoring import Score, Scorer

log = logging.getLogger(__name__)

Sink = Callable[[list[Routed]], None]


@dataclass(frozen=True)
class Outputs:
    experts: Path | None = None
    page: Path | None = None


def evaluate(outputs: Outputs, config: Config) -> dict[str, Any] | None:
    """The results, on the first rank. What it says on the way goes to stderr."""
    with contextlib.redirect_stdout(sys.stderr), contextlib.ExitStack() as stack, torch.no_grad():
        config = resolve(_for_scoring(config))
        require(
            config.model.moe_layers or not (outputs.page or outputs.experts),
            f"{config.init_from} is a dense model, so it has no experts to show. Leave out --experts and --page.",
        )
        corpus = load_on_ranks(config, lambda: load_for_scoring(config.data))
        for source in corpus.sources:
            describe_packing(source, config.data, source.validation)
        layers, sinks = config.model.moe_layers, list[Sink]()
        sample = Sample(len(corpus.sources))
        if outputs.page and rank() == 0:
            sinks.append(sample.add)
        if path := outputs.experts:
            on_first_rank(lambda: sinks.append(stack.enter_context(parquet_written(path, corpus, layers))))

        def keep(rows: list[Routed]) -> None:
            in_order = [row for part in gather_from_ranks(rows) for row in part]
            on_first_rank(lambda: [sink(in_order) for sink in sinks])

        decoder = stack.enter_context(_loaded(config, corpus))
        scores = _score(config, corpus, decoder, keep if outputs.page or outputs.experts else None)
        require(
            all(math.isfinite(score.nats) for score in scores),
            f"The loss of {config.init_from} is not finite. Try a checkpoint from before it diverged.",
        )
        if rank() != 0:
            return None
        results = results_of(config, corpus, scores)
        if outputs.page:
            write_text(outputs.page, render_page(results, corpus, sample, layers, config.moe.num_experts))
        return results


def _for_scoring(config: Config) -> Config:
    """Every token is read, and none is dropped by a capacity limit."""
    inference, share = config.for_inference(), config.micro_batch
    data = replace(config.data, max_val_tokens=None, global_batch=share * config.trainer.world_size)
    trainer = replace(config.trainer, cuda_graph=False, grad_precision="fp32")
    return replace(config, model=inference.model, moe=inference.moe, data=data, trainer=trainer)


@contextlib.contextmanager
def _loaded(config: Config, corpus: Corpus) -> Iterator[Decoder]:
    stored, device = open_model(str(config.init_from)), own_device(config)
    on_every_rank(stored.check)
    decoder = outline_decoder(config, config.model.vocab_size or corpus.tokenizer.vocab_size).requires_grad_(False)
    meshes = build_meshes(config.layout, device.type) if config.layout.sharded else None
    with materialize(decoder, config, device, meshes, stored).installed():
        yield decoder.eval()


def _score(config: Config, corpus: Corpus, decoder: Decoder, keep: Sink | None) -> list[Score]:
    device, stream = own_device(config), TokenStream(corpus, config, rank())
    scorer, sequences = Scorer(corpus, device), sum(len(each.validation) for each in corpus.sources)
    with tqdm(
        desc="Scoring", total=sequences, unit="seq", disable=rank() != 0, mininterval=0.2 if sys.stderr.isatty() else 30
    ) as bar:
        for on_host in stream.validation():
            batch = on_host.to(device)
            output = decoder(**batch.arguments, with_routing=keep is not None)
            losses = scorer.add(output, batch)
            if keep is not None:
                keep(routed_rows(on_host, output, losses))
            bar.update(min(config.data.global_batch, sequences - bar.n))
    return scorer.scores()
