import numpy as np
import pytest
from tokenizers import processors

from moe.commands.hydra_app import compose
from moe.data import corpus
from moe.data.corpus import load_corpus
from moe.errors import UserError
from tests.data import corpora
from tests.data.corpora import train_tokenizer, write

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


@pytest.mark.parametrize(
    ("overrides", "warning"),
    [
        ("data.path=a.txt data.val_path=copy.txt", "data.val_path has text of data.path"),
        (
            "+data.mix.x.path=a.txt +data.mix.x.val_path=b.txt +data.mix.y.path=b.txt",
            "x.val_path has text of data.mix.y",
        ),
        ("data.path=*.txt data.val_path=b.txt", None),
    ],
)
def test_validation_text_that_is_trained_on_gets_a_warning(tmp_path, monkeypatch, overrides, warning):
    monkeypatch.chdir(tmp_path)
    for name, text in (("a", "one "), ("copy", "one "), ("b", "two ")):
        write(tmp_path / f"{name}.txt", text * 100)
    monkeypatch.setattr(corpus.log, "warning", (said := []).append)
    corpus.load_corpus(compose(overrides.split()).data)
    assert [warning in each for each in said] == ([True] if warning else [])


def test_ready_tokens_end_a_document_at_one_token_though_the_tokenizer_also_begins_with_it(tmp_path):
    tokenizer = train_tokenizer(tmp_path)
    tokenizer.post_processor = processors.TemplateProcessing("</s> $A", special_tokens=[("</s>", 0)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    path = write(tmp_path / "ready.bin", np.array([300, 301, 0, 302, 303] * 20, "<u2").tobytes())
    data = compose(
        [f"data.path={path}", f"data.tokenizer={tmp_path}", "data.document_mask=true", "data.seq_len=4"]
    ).data
    assert corpus.load_for_scoring(data).sources[0].validation.row(0).ends.tolist() == [False, False, True, False]
