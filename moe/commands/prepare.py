"""`moe prepare [overrides]`"""

import logging
import time
from collections.abc import Sequence

from moe.commands.hydra_app import compose
from moe.data.cache import cache_folder
from moe.data.corpus import load_corpus
from moe.data.summary import describe_corpus

log = logging.getLogger(__name__)

USAGE = """\
Usage: moe prepare [overrides], with the overrides of `moe train`

Tokenizes data.path or data.mix into the token cache, or checks its ready tokens, so that training starts at once. The
cache is in $MOE_CACHE, or else in ~/.cache/moe-recipes.

  moe prepare data.path=corpus/ data.tokenizer=openai-community/gpt2"""


def main(arguments: Sequence[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        print(USAGE)
        return
    started, config = time.perf_counter(), compose(arguments)
    data, corpus = config.data, load_corpus(config.data, as_served=config.init_from is not None)
    describe_corpus(corpus, data)
    train, validation = (sum(getattr(each, part).size for each in corpus.sources) for part in ("train", "validation"))
    steps = sum(source.train.epoch for source in corpus.sources) / data.global_batch
    log.info(
        f"Ready in {time.perf_counter() - started:.1f} s: {train + validation:,} tokens from a vocabulary of "
        f"{corpus.tokenizer.vocab_size:,}; {train:,} to train on and {validation:,} to validate.\n"
        f"An epoch is {steps:,.1f} steps of {data.global_batch} sequences of {data.seq_len} tokens.\n"
        f"Fingerprint: {corpus.fingerprint}\nCache: {cache_folder()}"
    )
