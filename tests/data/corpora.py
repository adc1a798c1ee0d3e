"""What the tests of the data pipeline share."""

import argparse
import json
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from moe.config.data import DataConfig
from moe.data.corpus import Corpus, Source, load_corpus
from moe.data.sequences import Text
from moe.data.tokenizer import ByteTokenizer, load_tokenizer
from moe.errors import UserError

DOCUMENTS = ['Café "au" lait.\nTwice.', "日本語 😀 \u2028 {]", "the third"]
JOINED = list(b"\xff".join(text.encode() for text in DOCUMENTS))
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in DOCUMENTS)
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
PROSE = Path(argparse.__file__).read_text(encoding="utf-8")[:40_000] + "日本語、そして 1234567 é don't.  \n\n" * 500


def load(path, **keys):
    path = [str(each) for each in path] if isinstance(path, list) else str(path)
    batches = {"seq_len": 2, "global_batch": 1, "micro_batch": None, "val_fraction": 0.25, "max_val_tokens": None}
    (source,) = load_corpus(DataConfig(**{"path": path, "tokenizer": "bytes"} | batches | keys)).sources
    return source


def corpus_of(train, validation, length):
    return Corpus([Source(None, 1, Text(train, length), Text(validation, length), "")], ByteTokenizer())


def tokens(path, **keys):
    corpus = load(path, **keys)
    return np.concatenate([corpus.train.tokens, corpus.validation.tokens]).tolist()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def train_tokenizer(folder, style="gpt2"):
    """A small tokenizer of the library, saved in `folder`. Its id 0 is `</s>`."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    gpt2 = style == "gpt2"
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False) if gpt2 else pre_tokenizers.Metaspace()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=600, special_tokens=["</s>", "<s>", "<unk>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([PROSE[-25_000:]], trainer)
    if not gpt2:  # as Llama 2: no words, a space put before the text, and a token to begin it
        tokenizer.pre_tokenizer = None
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


def hub_tokenizer(name):
    try:
        return load_tokenizer(name)
    except UserError as error:
        if "the Hub gave no" not in str(error):
            raise
        pytest.skip("the Hub is unreachable")


def chat_tokenizer(folder, template=TEMPLATE):
    """`<s>` begins a turn and `</s>` ends it."""
    folder.mkdir(exist_ok=True)
    library = train_tokenizer(folder)
    library.decoder = decoders.ByteLevel()
    library.save(str(folder / "tokenizer.json"))
    return str(write(folder / "chat_template.jinja", template).parent)


def chat(*turns):
    """The user speaks first."""
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]


def json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
