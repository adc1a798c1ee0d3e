import functools

import numpy as np
import pytest
import torch

from moe.commands.hydra_app import compose
from moe.data.shuffle import shuffled
from moe.data.stream import TokenStream
from tests.data.corpora import corpus_of

# Each token is its own position.
CORPUS = corpus_of(np.arange(16 * 4 + 3), np.arange(43), 4)


@functools.cache
def streams(*overrides, ranks=1, done=0):
    config = compose(
        ["data.seq_len=4", "data.global_batch=8", "trainer.max_steps=4", f"trainer.devices={ranks}", *overrides]
    )
    return [TokenStream(CORPUS, config, rank, done) for rank in range(ranks)]


def global_batches(*overrides, **options):
    return [
        torch.cat([batch.inputs for batch in step]).tolist()
        for step in zip(*streams(*overrides, **options), strict=True)
    ]


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000])
def test_the_shuffle_is_a_permutation(size):
    assert sorted(shuffled(index, size, "key") for index in range(size)) == list(range(size))


def test_the_order_is_the_one_that_checkpoints_rely_on():
    assert [shuffled(index, 1000, "0/0") for index in range(5)] == [893, 53, 633, 626, 1]


def test_each_epoch_holds_every_sequence_once_in_a_new_order():
    starts = [sequence[0] for batch in global_batches() for sequence in batch]
    assert sorted(starts[:16]) == sorted(starts[16:]) == list(range(0, 64, 4))
    assert starts[:16] != starts[16:] and global_batches("seed=1") != global_batches()
    assert all(torch.equal(batch.targets, batch.inputs + 1) and batch.mask is None for batch in streams()[0])


def test_ranks_and_resuming_only_slice():
    assert global_batches(ranks=4) == global_batches("data.micro_batch=2") == global_batches()
    assert global_batches(ranks=2, done=3) == global_batches()[3:]


@pytest.mark.parametrize("ranks", [1, 4])
def test_validation_predicts_every_token_once(ranks):
    per_rank = [list(stream.validation()) for stream in streams(ranks=ranks)]
    assert len({len(batches) for batches in per_rank}) == 1
    targets = torch.cat([batch.targets[batch.mask] for batches in per_rank for batch in batches])
    assert targets.sort().values.tolist() == list(range(1, 43))


def test_a_long_validation_text_is_sampled_evenly():
    (batch,) = streams("data.max_val_tokens=12")[0].validation()
    assert batch.inputs[batch.mask[:, 0], 0].tolist() == [0, 12, 28]
