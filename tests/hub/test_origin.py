"""What a source says about tokens and generation, on its way through runs to an export."""

import json
import shutil

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from moe.commands.main import main
from moe.errors import UserError
from moe.hub.origin import ORIGIN, Origin
from moe.model import generation
from tests.data.corpora import chat, json_lines, write
from tests.hub.releases import edit_json, export, read_json, saved
from tests.support import train

IDS = {"eos_token_id": [0, 1, 2], "bos_token_id": 3, "pad_token_id": 4}
GENERATION = IDS | {"eos_token_id": [1, 2], "do_sample": True, "temperature": 0.6, "suppress_tokens": [5]}
SETTINGS = {"eos_token": "</s>", "padding_side": "left", "sep_token": "<sep>", "additional_special_tokens": ["<end>"]}


@pytest.fixture
def source(tmp_path):
    saved("mixtral", folder := tmp_path / "in", changes=IDS)
    names = ["?", "</s>", "<end>", "<s>", "<pad>", "<sep>", "def", "return"]
    words = Tokenizer(models.WordLevel({name: index for index, name in enumerate(names)}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(SETTINGS | {"tokenizer_class": "PreTrainedTokenizerFast"}))
    (folder / "generation_config.json").write_text(json.dumps(GENERATION))
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}<end>")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    (tmp_path / "text.txt").write_text("def return other " * 100)
    return folder


def said_by(folder):
    config, tokenizer = AutoConfig.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    return (
        {key: getattr(config, key) for key in IDS},
        GenerationConfig.from_pretrained(folder).to_dict(),
        (tokenizer.padding_side, tokenizer.sep_token, sorted(tokenizer.all_special_ids), tokenizer.chat_template),
    )


def test_it_outlives_the_source_a_resume_and_a_second_run(source, tmp_path):
    expected, data = said_by(source), f"data.path={tmp_path}/text.txt"
    assert expected[0] == IDS and said_by(export(source, tmp_path / "direct")) == expected
    train(tmp_path / "first", f"init_from={source}", data, "trainer.max_steps=1")
    shutil.rmtree(source)
    train(tmp_path / "first", f"resume={tmp_path}/first", f"init_from={source}", data, "trainer.max_steps=2")
    train(tmp_path / "second", f"init_from={tmp_path}/first", data, "trainer.max_steps=1")
    assert said_by(export(tmp_path / "second", tmp_path / "out")) == expected


def test_sampling_stops_at_each_id_of_the_generation_config(source, monkeypatch, capsys):
    script = iter([0, 7, 2, 6, 1])  # 0 is a stop id of config.json alone, and 1 is the tokenizer's
    monkeypatch.setattr(generation, "predictor", lambda *_: lambda *_: torch.eye(8)[next(script)])
    main(["sample", str(source), "--prompt", "def", "--temperature", "0", "--cpu"])
    assert capsys.readouterr().out == "def ? return\n"


@pytest.mark.parametrize(("file", "stops"), [("generation_config.json", ["1", 2]), ("config.json", 1.0)])
def test_a_stop_id_that_would_never_match_is_refused(source, file, stops):
    edit_json(source / file, {"eos_token_id": stops})
    with pytest.raises(SystemExit, match=f"/{file} has eos_token_id=.* Write a whole number"):
        main(["sample", str(source)])


def ending_turns_with(source, inner, last):
    ends = "{{ '" + last + "' if loop.last and m.role == 'assistant' else '" + inner + "' }}"
    (source / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}" + ends + "{% endfor %}")


@pytest.mark.parametrize(("last", "answer"), [("<end>", "def <sep> return"), ("<sep>", "def")])
def test_a_chat_stops_at_the_end_of_turn_that_the_source_names(source, monkeypatch, capsys, last, answer):
    """gpt-oss ends its reasoning as it ends the earlier turns, and goes on. A base model names no end of a turn."""
    ending_turns_with(source, "<sep>", last)
    script = iter([6, 5, 7, 2])
    monkeypatch.setattr(generation, "predictor", lambda *_: lambda *_: torch.eye(8)[next(script)])
    main(["sample", str(source), "--chat", "--prompt", "def", "--temperature", "0", "--cpu"])
    assert capsys.readouterr().out.strip() == answer


def test_a_base_model_that_was_trained_on_chats_stops_at_the_end_of_its_turn(source, tmp_path):
    ending_turns_with(source, "<sep>", "<sep>")
    chats = write(tmp_path / "chats.jsonl", json_lines({"messages": chat("def", "return")} for _ in range(40)))
    data = [f"data.path={chats}", "data.format=chat"]
    train(tmp_path / "run", f"init_from={source}", *data, "lora.rank=2", "trainer.max_steps=1")
    for out in (export(tmp_path / "run", tmp_path / "out"), export(tmp_path / "run", tmp_path / "a", "--adapter")):
        assert read_json(out / "generation_config.json") == GENERATION | {"eos_token_id": [1, 2, 5]}


def test_another_tokenizer_leaves_only_what_names_no_token(source, tmp_path):
    train(tmp_path / "run", f"init_from={source}", "data.tokenizer=bytes", "trainer.max_steps=1")
    out = export(tmp_path / "run", tmp_path / "out")
    assert read_json(out / "generation_config.json") == {"eos_token_id": 255, "do_sample": True, "temperature": 0.6}
    assert said_by(out)[0] == {"eos_token_id": 255, "bos_token_id": None, "pad_token_id": None}
    assert not (out / "additional_chat_templates").exists()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"format_version": 2}, "upgrade"),
        ({"generation": []}, "cannot be used"),
        ({"token_ids": {"vocab_size": 1}}, "invalid token id"),
        ({"templates": {"../other": ""}}, "invalid token id or template"),
    ],
)
def test_a_stored_origin_is_checked(tmp_path, changes, words):
    Origin("mixtral", IDS, GENERATION).save(tmp_path)
    assert Origin.of_checkpoint(tmp_path).stop_tokens == [1, 2]
    edit_json(tmp_path / ORIGIN, changes)
    with pytest.raises(UserError, match=words):
        Origin.of_checkpoint(tmp_path)
