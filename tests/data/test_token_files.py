import itertools
import struct

import numpy as np
import pytest
import torch

from moe.commands.hydra_app import compose
from moe.data.corpus import load_corpus
from moe.data.stream import TokenStream
from moe.errors import UserError
from tests.data.corpora import JOINED, LINES, corpus_of, load, tokens, write

IDS = np.random.default_rng(0).integers(256, size=300).tolist()


def pack(ids, code="H"):
    return struct.pack(f"<{len(ids)}{code}", *ids)


def megatron(prefix, documents, code="H"):
    """As Megatron's `IndexedDatasetBuilder` writes them."""
    lengths = [len(each) for each in documents]
    pointers = [struct.calcsize(code) * each for each in itertools.accumulate([0, *lengths[:-1]])]
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, {"H": 8, "i": 4}[code], len(lengths), len(lengths) + 1)
    index = header + pack(lengths, "i") + pack(pointers, "q") + pack(range(len(lengths) + 1), "q")
    write(prefix.with_suffix(".idx"), index)
    return write(prefix.with_suffix(".bin"), b"".join(pack(each, code) for each in documents))


@pytest.mark.parametrize("code", ["H", "i"])
@pytest.mark.parametrize("name", ["web", "web.bin", "web.idx", "web.*", "."])
def test_megatron(tmp_path, code, name):
    megatron(tmp_path / "web", [IDS[:7], IDS[7:200], IDS[200:]], code)
    assert tokens(tmp_path / name) == IDS


def test_nanogpt_is_read_in_place(tmp_path):
    path = write(tmp_path / "train.BIN", pack(IDS))
    assert tokens(path) == IDS and load(path).train.tokens.filename == path


@pytest.mark.parametrize(("magic", "code"), [(20240520, "H"), (20240801, "I")])
def test_a_header_is_not_taken_for_tokens(tmp_path, magic, code):
    assert tokens(write(tmp_path / "a.bin", pack([magic, 1, 300, *[0] * 253], "i") + pack(IDS, code))) == IDS


def test_wide_ids_must_be_declared(tmp_path):
    path = write(tmp_path / "a.bin", pack(IDS, "I"))
    with pytest.raises(UserError, match=r"data\.token_dtype=uint32"):
        load(path)
    assert tokens(path, token_dtype="uint32") == IDS


def test_shards_give_the_batches_of_one_array(tmp_path):
    for number, (start, stop) in enumerate(itertools.pairwise([0, 5, 5, 6, 250, 300])):
        write(tmp_path / f"{number}.bin", pack(IDS[start:stop]))
    config = compose(
        [
            "data.seq_len=8",
            "data.global_batch=28",
            "trainer.max_steps=1",
            f"data.path={tmp_path}",
            "data.val_fraction=0.25",
        ]
    )
    whole = corpus_of(np.array(IDS[:225]), np.array(IDS[225:]), 8)
    ours, expected = (TokenStream(corpus, config) for corpus in (load_corpus(config.data), whole))
    for batch, other in zip([*ours, *ours.validation()], [*expected, *expected.validation()], strict=True):
        assert batch.map(torch.Tensor.tolist) == other.map(torch.Tensor.tolist)


def test_the_fingerprint_is_that_of_the_same_tokens_as_text(tmp_path):
    ready, text = write(tmp_path / "a.bin", pack(JOINED)), write(tmp_path / "a.jsonl", LINES)
    assert load(ready).fingerprint == load(text).fingerprint


@pytest.mark.parametrize("bad", [256, -1])
def test_an_id_beyond_the_vocabulary(tmp_path, bad):
    with pytest.raises(UserError, match=rf"web\.bin, token 300 .*id {bad} is beyond"):
        load(megatron(tmp_path / "web", [IDS, [bad]], "i"))


@pytest.mark.parametrize(
    ("name", "keep", "words"),
    [
        ("web.bin", 598, "has 598 bytes, and web.idx calls for 600"),
        ("web.idx", 40, "cut short"),
        ("web.idx", 5, "not a"),
    ],
)
def test_a_pair_that_is_cut_short(tmp_path, name, keep, words):
    megatron(tmp_path / "web", [IDS])
    write(tmp_path / name, (tmp_path / name).read_bytes()[:keep])
    with pytest.raises(UserError, match=words):
        load(tmp_path / "web")


@pytest.mark.parametrize("narrow", ["uint8", "uint16", "uint32", "int32"])
def test_64_bit_ids_are_never_read_as_narrower_ones(tmp_path, narrow):
    path = write(tmp_path / "a.bin", pack(IDS, "q"))
    with pytest.raises(UserError, match=r"data\.token_dtype=int64"):
        load(path, token_dtype=narrow)
    assert tokens(path, token_dtype="int64") == IDS


@pytest.mark.parametrize("code", ["H", "I"])
def test_datatrove(tmp_path, code):
    write(tmp_path / "000.ds", pack(IDS, code))
    write(tmp_path / "000.ds.index", pack([7, 300], "Q"))
    write(tmp_path / "000.ds.metadata", "gpt2|2\n300\n300 T")
    assert tokens(tmp_path) == IDS


def test_olmos_arrays_have_no_header_and_a_table_beside_them(tmp_path):
    write(tmp_path / "part-0.npy", pack(IDS))
    write(tmp_path / "part-0.csv.gz", b"")
    assert tokens(tmp_path) == IDS
    (tmp_path / "part-0.csv.gz").unlink()
    write(tmp_path / "a.jsonl", LINES)
    assert tokens(tmp_path) == JOINED


def test_numpys_own_arrays(tmp_path):
    np.save(path := tmp_path / "a.npy", np.array(IDS, ">i8").reshape(10, 30))
    assert tokens(path) == IDS
    for array, words in ((np.array(IDS, float), "holds float64"), (np.array([None]), "Cannot read")):
        np.save(path, array)
        with pytest.raises(UserError, match=words):
            load(path)
