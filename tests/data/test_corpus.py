import pytest

from moe.commands.hydra_app import compose
from moe.data.corpus import load_corpus
from moe.errors import UserError
from tests.data import corpora

TEXT = "Ünïcode, and a line.\n" * 100


@pytest.fixture
def load(tmp_path):
    def load(content):
        return corpora.load(corpora.write(tmp_path / "my tèxt.TXT", content), seq_len=64, val_fraction=0.1)

    return load


def test_the_last_tenth_validates(load):
    corpus, content = load(TEXT.encode()), TEXT.encode()
    assert bytes(corpus.train.tokens) == content[:2070] and bytes(corpus.validation.tokens) == content[2070:]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_how_a_file_was_saved_does_not_matter(load, encoding, newline):
    assert load(TEXT.replace("\n", newline).encode(encoding)).fingerprint == load(TEXT.encode()).fingerprint


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"one\ntwo \xe9\n" * 99, "TXT, line 2: the byte 0xE9 is not UTF-8"),
        ("text".encode("utf-16-le") * 99, "line 1: a NUL character"),
        (b"", "too short"),
        (b"x" * 60, "data.seq_len=64"),
    ],
)
def test_unusable_files(load, content, words):
    with pytest.raises(UserError, match=words):
        load(content)


@pytest.mark.parametrize(
    ("name", "words"), [("missing.txt", "No such file"), (".", "holds no file"), ("*.txt", "nothing matches")]
)
def test_unreadable_paths(tmp_path, name, words):
    with pytest.raises(UserError, match=words):
        corpora.load(tmp_path / name)


def test_the_default_is_the_standard_library():
    (corpus,) = load_corpus(compose().data).sources
    assert corpus.train.size > 2_000_000 and b"class ArgumentParser(" in bytes(corpus.train.tokens)
