"""`moe prepare [overrides]`"""

import logging
import time
from collections.abc import Sequence

from moe.commands.hydra_app import compose
from moe.data.cache import cache_folder
from moe.data.corpus import load_corpus

log = logging.getLogger(__name__)

USAGE = """\
Usage: moe prepare [overrides], with the overrides of `moe train`

Tokenizes data.path into the token cache, or checks its ready tokens, so that training starts at once. The cache is in
$MOE_CACHE, or else in ~/.cache/moe-recipes.

  moe prepare data.path=corpus/ data.tokenizer=openai-community/gpt2"""


def main(arguments: Sequence[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        print(USAGE)
        return
    started = time.perf_counter()
    data = compose(arguments).data
    corpus = load_corpus(data)
    train, validation = len(corpus.train), len(corpus.validation)
    log.info(
        f"Ready in {time.perf_counter() - started:.1f} s: {train + validation:,} tokens from a vocabulary of "
        f"{corpus.vocab_size:,}; {train:,} to train on and {validation:,} to validate.\n"
        f"An epoch is {(train - 1) // data.seq_len / data.global_batch:,.1f} steps of {data.global_batch} sequences "
        f"of {data.seq_len} tokens.\nFingerprint: {corpus.fingerprint}\nCache: {cache_folder()}"
    )
