import json

import huggingface_hub
import pytest
import tokenizers

from moe.commands.hydra_app import compose
from moe.data import encoding
from moe.data.corpus import load_corpus
from moe.data.tokenizer import load_tokenizer
from moe.errors import UserError
from tests.data.corpora import DOCUMENTS, LINES, PROSE, hub_tokenizer, tokens, train_tokenizer, write

TRICKY = " Hé ÿ\xad <|endoftext|> </s>\0\n\n 日本 😀 . n't" + "".join(map(chr, range(1, 0x800, 3)))


@pytest.mark.parametrize("style", ["gpt2", "llama"])
def test_a_text_cut_into_pieces_has_the_ids_of_the_whole(tmp_path, monkeypatch, style):
    monkeypatch.setattr(encoding, "_PIECE", 200)
    monkeypatch.setattr(encoding, "_BATCH", 5000)
    text = PROSE + "x" * 3000 + "</s>" * 500 + " " * 3000 + PROSE[:3000]
    expected = train_tokenizer(tmp_path, style).encode(text, add_special_tokens=False).ids
    assert tokens(write(tmp_path / "a.txt", text), tokenizer=str(tmp_path)) == expected


def test_a_text_without_words_is_cut_too_and_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "_LONGEST_PIECE", 20_000)
    assert max(len(piece.text) for piece in encoding._cut(["ab" * 99_000], load_tokenizer("bytes"))) < 40_000
    assert bytes(tokens(write(tmp_path / "a.txt", "ab" * 99_000))) == b"ab" * 99_000


def test_documents_are_whole_and_joined_by_the_end_token(tmp_path):
    library = train_tokenizer(tmp_path, "llama")
    first, second, third = (library.encode(text, add_special_tokens=False).ids for text in DOCUMENTS)
    library.enable_truncation(3)
    library.enable_padding(length=50)
    library.save(spec := str(tmp_path / "tokenizer.json"))
    path = write(tmp_path / "a.jsonl", LINES)
    assert tokens(path, tokenizer=spec) == [*first, 0, *second, 0, *third]
    write(tmp_path / "tokenizer_config.json", json.dumps({"eos_token": {"content": "<s>"}}))
    assert tokens(path, tokenizer=spec) == [*first, 1, *second, 1, *third]
    assert load_tokenizer(spec).vocab_size == library.get_vocab_size()


def test_ids_beyond_16_bits(tmp_path):
    library = tokenizers.Tokenizer(tokenizers.models.WordLevel({"</s>": 0, "a": 1, "b": 70_000}))
    library.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    library.save(str(tmp_path / "tokenizer.json"))
    assert tokens(write(tmp_path / "a.txt", "a b " * 9), tokenizer=str(tmp_path)) == [1, 70_000] * 9
    with pytest.raises(UserError, match="cannot encode"):
        tokens(write(tmp_path / "a.txt", "c"), tokenizer=str(tmp_path))


@pytest.mark.parametrize("style", ["bytes", "gpt2", "llama"])
def test_transformers_opens_what_is_saved(tmp_path, style):
    from transformers import AutoTokenizer

    if style == "bytes":
        ours, expected, end = load_tokenizer("bytes"), list(TRICKY.encode()), 255
    else:
        expected, end = train_tokenizer(tmp_path, style).encode(TRICKY, add_special_tokens=False).ids, 0
        ours = load_tokenizer(str(tmp_path))
    ours.save(tmp_path / "saved")
    theirs, again = AutoTokenizer.from_pretrained(tmp_path / "saved"), load_tokenizer(str(tmp_path / "saved"))
    assert ours.encode(TRICKY) == theirs(TRICKY).input_ids == again.encode(TRICKY) == expected
    assert ours.end_of_text == theirs.eos_token_id == end and len(theirs) == ours.vocab_size
    assert again.fingerprint == ours.fingerprint


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "there is no file"),
        ("{", "as JSON"),
        ("{}", "not a file of the tokenizers library"),
        (tokenizers.Tokenizer(tokenizers.models.BPE()).to_str(), "no end-of-text token"),
    ],
)
def test_unusable_tokenizers(tmp_path, content, words):
    if content:
        write(tmp_path / "tokenizer.json", content)
    with pytest.raises(UserError, match=words):
        load_tokenizer(str(tmp_path))


def test_a_name_that_the_hub_does_not_give(monkeypatch):
    def refuse(*_, **__):
        raise OSError("404")

    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", refuse)
    with pytest.raises(UserError, match=r"data\.tokenizer=byte is no file or folder.*404"):
        load_tokenizer("byte")


def test_gpt2_from_the_hub():
    gpt2 = hub_tokenizer("openai-community/gpt2")
    assert (gpt2.vocab_size, gpt2.end_of_text, gpt2.encode("Hello world")) == (50257, 50256, [15496, 995])


TOOL = {"content": "<tool>", "lstrip": True, "normalized": False, "special": True}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer_config.json", {"added_tokens_decoder": {"600": TOOL}}),
        ("tokenizer_config.json", {"additional_special_tokens": ["<tool>"]}),
        ("tokenizer_config.json", {"pad_token": "<tool>"}),
        ("special_tokens_map.json", {"eos_token": "<tool>"}),
        ("added_tokens.json", {"<tool>": 600}),
    ],
)
def test_tokens_that_the_other_files_add_are_those_of_transformers(tmp_path, name, content):
    from transformers import AutoTokenizer

    train_tokenizer(tmp_path)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
    write(tmp_path / "tokenizer_config.json", json.dumps(settings))
    write(tmp_path / name, json.dumps(content | settings if name == "tokenizer_config.json" else content))
    theirs, ours, text = AutoTokenizer.from_pretrained(tmp_path), load_tokenizer(str(tmp_path)), "a <tool> b"
    assert ours.encode(text) == theirs(text).input_ids and 600 in ours.encode(text)
    assert ours.end_of_text == (theirs.eos_token_id or 0)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"add_prefix_space": True}, "add_prefix_space=true"),
        ({"do_lower_case": True}, "do_lower_case=true"),
        ({"added_tokens_decoder": {"700": TOOL}}, "listed as id 700"),
    ],
)
def test_settings_that_contradict_the_definition_are_refused(tmp_path, settings, words):
    train_tokenizer(tmp_path)
    write(tmp_path / "tokenizer_config.json", json.dumps(settings))
    with pytest.raises(UserError, match=words):
        load_tokenizer(str(tmp_path))


@pytest.mark.parametrize(("end", "end_id"), [("</s>", 0), ("<s>", 1)])
def test_as_served_each_document_begins_as_a_prompt_does(tmp_path, end, end_id):
    library = train_tokenizer(tmp_path, "llama")
    write(tmp_path / "tokenizer_config.json", json.dumps({"eos_token": end}))
    path = write(tmp_path / "a.jsonl", LINES)
    overrides = [f"data.path={path}", f"data.val_path={path}", f"data.tokenizer={tmp_path}", "data.document_mask=true"]
    documents = [[*library.encode(text).ids, end_id] for text in DOCUMENTS]
    length = sum(map(len, documents)) - 2
    (source,) = load_corpus(compose([*overrides, f"data.seq_len={length}"]).data, as_served=True).sources
    assert source.train.tokens.tolist() == [each for ids in documents for each in ids][:-1]
    assert source.train.row(0).ends.nonzero()[0].tolist() == [len(documents[0]) - 1, length + 1 - len(documents[2])]


@pytest.mark.parametrize("style", ["bytes", "gpt2", "llama"])
def test_the_tokens_bytes_and_pieces_add_up_to_the_text(tmp_path, style):
    if style != "bytes":
        library = train_tokenizer(tmp_path, style)
        library.decoder = tokenizers.decoders.ByteLevel() if style == "gpt2" else tokenizers.decoders.Metaspace()
        library.save(str(tmp_path / "tokenizer.json"))
    ours, text = load_tokenizer("bytes" if style == "bytes" else str(tmp_path)), "日本語、そして é don't"
    ids = ours.encode(text)
    assert ours.byte_lengths[[*ids, ours.end_of_text]].sum() == len(text.encode()) + (style == "llama")  # its space
    assert "".join(ours.pieces(ids)) == text
