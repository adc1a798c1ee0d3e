"""What `moe eval` finds, as JSON and as a table."""

from collections.abc import Sequence
from typing import Any

from moe.config.schema import Config
from moe.data.corpus import Corpus
from moe.data.sequences import Chats
from moe.report.table import Table
from moe.routing.health import dead_share, load_entropy, max_violation
from moe.training.scoring import Score

_HEALTH = {"max_violation": max_violation, "dead_share": dead_share, "load_entropy": load_entropy}
_FORMATS = {"tokens": ",", "loss": ".4f", "bits_per_byte": ".4f", **dict.fromkeys(_HEALTH, ".3f")}


def results_of(config: Config, corpus: Corpus, scores: Sequence[Score]) -> dict[str, Any]:
    """The totals are over all tokens, whatever the weights of a mix."""
    total = Score._make(map(sum, zip(*scores, strict=True)))
    chats = [source.validation.tally for source in corpus.sources if isinstance(source.validation, Chats)]
    return {
        "model": config.init_from,
        "seq_len": config.data.seq_len,
        **_measures(total),
        "chats_too_long": sum(tally.too_long for tally in chats),
        "chats_dropped": sum(tally.left_out for tally in chats),
        "sources": {
            each.name: _measures(score) for each, score in zip(corpus.sources, scores, strict=True) if each.name
        },
    }


def results_table(results: dict[str, Any]) -> Table:
    named = [*results["sources"].items(), ("(all)", results)]
    keys = [key for key in _FORMATS if key in results]  # a dense model has no routing
    rows = [[name, *(format(each[key], _FORMATS[key]) for key in keys)] for name, each in named]
    return Table(["source", *(key.replace("_", " ") for key in keys)], rows, len(keys))


def _measures(score: Score) -> dict[str, float]:
    health = {name: measure(score.counts).mean().item() for name, measure in _HEALTH.items() if len(score.counts)}
    return {
        "loss": score.loss,
        "tokens": score.tokens,
        "bytes": score.bytes,
        "bits_per_byte": score.bits_per_byte,
        **health,
    }
