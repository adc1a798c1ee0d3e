"""Random tokens that are packed and masked as the config's data would be."""

import numpy as np

from moe.config.schema import Config
from moe.data.chat.packing import pack
from moe.data.chat.tokens import CELL, LEARNED, OPENS
from moe.data.corpus import Corpus, Source
from moe.data.sequences import Chats, Sequences, Text
from moe.data.tokenizer import ByteTokenizer

_DOCUMENT = 12  # tokens, on average


def random_corpus(config: Config) -> Corpus:
    """With enough sequences for one step."""
    data, tokenizer, random = config.data, ByteTokenizer(), np.random.default_rng(config.seed)
    size = data.global_batch * data.seq_len + 1
    tokens = random.integers(tokenizer.vocab_size, size=2 * size if data.has_chats else size)
    sequences: Sequences
    if data.has_chats:
        cells = tokens.astype(CELL) | LEARNED * (random.random(len(tokens)) < 0.5)
        cells[:: data.seq_len * 2 // 5] = tokens[:: data.seq_len * 2 // 5] | OPENS  # two to a sequence, and padding
        sequences = Chats(np.concatenate([*pack(cells, data.seq_len, truncate=False)], axis=None), data.seq_len)
    elif data.document_mask:
        tokens[random.random(size) < 1 / _DOCUMENT] = tokenizer.end_of_text
        sequences = Text(tokens, data.seq_len, tokenizer.end_of_text)
    else:
        sequences = Text(tokens, data.seq_len)
    return Corpus([Source(None, 1, sequences, sequences, "")], tokenizer)
