"""A text coloured by expert, and each expert's typical tokens, as one HTML file without scripts."""

from collections.abc import Iterator, Sequence
from html import escape
from importlib.resources import files
from typing import Any

import numpy as np

from moe.data.corpus import Corpus
from moe.data.tokenizer import Tokenizer
from moe.evaluate.results import results_table
from moe.evaluate.routed import Routed
from moe.report.page import html_page, html_table
from moe.report.runs import printable

_SAMPLED = 200_000  # tokens from which the typical ones are found, shared by the sources
_SHOWN = 3000  # tokens that are coloured, likewise
_TYPICAL = 10  # for each expert


class Sample:
    """The first tokens of each source, with each one's first expert in every layer."""

    def __init__(self, sources: int) -> None:
        self._room = [_SAMPLED // sources] * sources
        self.tokens: list[list[np.ndarray]] = [[] for _ in range(sources)]  # each [T]
        self.experts: list[list[np.ndarray]] = [[] for _ in range(sources)]  # each [T, L]

    def add(self, rows: list[Routed]) -> None:
        for row in rows:
            if (room := self._room[row.source]) > 0:
                self.tokens[row.source].append(row.tokens[:room])
                self.experts[row.source].append(row.experts[:room, :, 0].copy())
                self._room[row.source] -= len(row.tokens)


def render_page(results: dict[str, Any], corpus: Corpus, sample: Sample, layers: Sequence[int], experts: int) -> str:
    tokens, chosen = ([np.concatenate(each) for each in field] for field in (sample.tokens, sample.experts))
    parts = [
        html_table(results_table(results)),
        "<h2>The text by expert</h2><p>A token has the colour of the expert with its largest weight in the chosen "
        "layer. Point at one to see that expert's number.</p>",
        *(
            f'<input type="radio" name="layer" id="l{at}"{" checked" * (at == len(layers) // 2)}>'
            f'<label for="l{at}">Layer {layer}</label>'
            for at, layer in enumerate(layers)
        ),
        "<main>",
    ]
    shown = max(50, _SHOWN // len(corpus.sources))
    for source, ids, firsts in zip(corpus.sources, tokens, chosen, strict=True):
        parts += [f"<h3>{escape(source.name)}</h3>"] if source.name else []
        parts.append(_coloured(corpus.tokenizer.pieces(ids[:shown].tolist()), firsts[:shown]))
    all_tokens, all_chosen = np.concatenate(tokens), np.concatenate(chosen)
    parts.append(
        f"<h2>Typical tokens</h2><p>From {len(all_tokens):,} tokens at the start of the text. A token is typical of "
        "an expert if it goes there first often, and seldom elsewhere.</p>"
    )
    for at in range(len(layers)):
        rows = "".join(_typical_rows(corpus.tokenizer, all_tokens, all_chosen[:, at], experts))
        head = '<tr><th>expert</th><th class="number">first for</th><th>tokens</th></tr>'
        parts.append(f'<table class="typical" id="t{at}"><thead>{head}</thead><tbody>{rows}</tbody></table>')
    style = files("moe.evaluate").joinpath("page.css").read_text(encoding="utf-8") + "".join(
        f"#l{at}:checked ~ main .text span {{ --e: var(--{at}); }} #l{at}:checked ~ main #t{at} {{ display: table; }}\n"
        for at in range(len(layers))
    )
    return html_page(f"Experts of {results['model']}", [*parts, "</main>"], style)


def typical_tokens(tokens: np.ndarray, experts: np.ndarray, expert: int) -> list[int]:
    """By how often the expert has a token, times its share of that token's occurrences."""
    ids, counts = np.unique(tokens[experts == expert], return_counts=True)
    return ids[np.argsort(-(counts**2) / np.bincount(tokens)[ids], kind="stable")[:_TYPICAL]].tolist()


def _typical_rows(tokenizer: Tokenizer, tokens: np.ndarray, chosen: np.ndarray, experts: int) -> Iterator[str]:
    for expert, count in enumerate(np.bincount(chosen, minlength=experts)):
        words = (tokenizer.pieces([tokenizer.end_of_text, each])[1] for each in typical_tokens(tokens, chosen, expert))
        cells = "".join(f"<code>{escape(printable(word))}</code> " for word in words)
        chip = f'<b style="--e:{expert}">{expert}</b>'
        yield f'<tr><td>{chip}</td><td class="number">{count / len(chosen):.1%}</td><td>{cells}</td></tr>\n'


def _coloured(pieces: Sequence[str], experts: np.ndarray) -> str:
    spans = []
    for piece, by_layer in zip(pieces, experts.tolist(), strict=True):
        text = "".join(letter if letter in "\n\t" else printable(letter) for letter in piece)
        numbers = ";".join(f"--{at}:{expert}" for at, expert in enumerate(by_layer))
        spans.append(f'<span style="{numbers}">{escape(text)}</span>')
    return f'<div class="text">{"".join(spans)}</div>'
