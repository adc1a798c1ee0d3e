import datetime
import gzip
import io
import json
import random
from unittest import mock

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from moe.commands.main import main
from moe.data.chat import packing
from moe.data.chat.tokens import CELL, LEARNED, OPENS
from moe.data.sequences import Chats
from moe.data.tokenizer import load_tokenizer
from moe.errors import UserError
from tests.data.corpora import TEMPLATE, chat, chat_tokenizer, hub_tokenizer, json_lines, load, write

PAIRS = [("Café?", "Oui, 日本 😀."), ("Two\nlines", "assistant"), ("Same", "Same")]
MESSAGES = [{"messages": chat(*pair)} for pair in PAIRS]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return chat_tokenizer(tmp_path_factory.mktemp("tokenizer"))


def conversations(path, tokenizer, **keys):
    """Each one's ids, and the text of each stretch of it that counts in the loss."""
    source = load(path, tokenizer=tokenizer, format="chat", val_path=str(path), **{"seq_len": 512} | keys)
    decode, found = load_tokenizer(tokenizer).decode, []
    for row in map(source.train.row, range(len(source.train))):
        for part in np.split(np.arange(len(row.inputs)), np.flatnonzero(row.ends)[:-1] + 1):
            counted = part[row.counted[part]]
            stretches = np.split(counted, np.flatnonzero(np.diff(counted) > 1) + 1)
            found.append((row.inputs[part].tolist(), [decode(row.targets[each].tolist()) for each in stretches]))
    return sorted(found)


@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "<|im_end|>"),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "<|end_of_text|>"),
    ],
)
def test_real_templates_give_the_ids_of_transformers_and_only_the_answers_count(tmp_path, monkeypatch, name, end):
    from transformers import AutoTokenizer

    clock = mock.Mock(now=lambda: datetime.datetime(2025, 1, 1))
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)
    hub_tokenizer(name)
    chats = [
        chat("Hi", "Hello!", "And 2 + 2?", "4, é 😀\n"),
        [{"role": "system", "content": "Be brief."}, *chat("Say assistant", "assistant", "Left open")],
        chat(f"Quote {end} it", "", "Again", "user"),
    ]
    theirs = AutoTokenizer.from_pretrained(name)
    expected = [
        (
            theirs.apply_chat_template(each, return_dict=False),
            [turn["content"] + end for turn in each if turn["role"] == "assistant"],
        )
        for each in chats
    ]
    path = write(tmp_path / "a.jsonl", json_lines({"messages": each} for each in chats))
    assert conversations(path, name) == sorted(expected)


def parquet(records):
    pyarrow.parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(records)), buffer := io.BytesIO())
    return buffer.getvalue()


SHAREGPT = [{"conversations": [{"from": "human", "value": a}, {"from": "GPT", "value": b}]} for a, b in PAIRS]
COMPLETIONS = [{"prompt": a, "completion": b} for a, b in PAIRS]
SAVED = {
    "sharegpt.json": json.dumps(SHAREGPT, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
    "completions.JSONL.gz": gzip.compress(json_lines(COMPLETIONS).encode("utf-16")),
    "lists.jsonl": json_lines({"prompt": chat(a, b)[:1], "completion": chat(a, b)[1:]} for a, b in PAIRS),
    "parts.jsonl": json_lines({"messages": chat(*([{"type": "text", "text": t}] for t in pair))} for pair in PAIRS),
    "messages.parquet": parquet(MESSAGES),
    "each-shape.parquet": parquet([MESSAGES[0], SHAREGPT[1], COMPLETIONS[2]]),
    "as-text.parquet": parquet([{"messages": json.dumps(each["messages"])} for each in MESSAGES]),
}


@pytest.mark.parametrize("name", SAVED)
def test_how_chats_were_saved_does_not_matter(tmp_path, tokenizer, name):
    expected = conversations(write(tmp_path / "a.jsonl", json_lines(MESSAGES)), tokenizer)
    assert sorted(learned for _, learned in expected) == sorted([f"{answer}</s>"] for _, answer in PAIRS)
    assert conversations(write(tmp_path / name, SAVED[name]), tokenizer) == expected


CALL = {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}
PROMPT = "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
TEMPLATES = {
    "trims": (TEMPLATE.replace("m.content", "m.content | trim"), chat("a", " b \n"), ["b</s>"]),
    "keeps blanks": (TEMPLATE, chat("a", " b \n"), [" b \n</s>"]),
    "marks": (
        TEMPLATE.replace("{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}"),
        chat("a", "b"),
        ["b</s>"],
    ),
    "no end of turn": (
        "{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n{% endfor %}",
        chat("a", "b", "c"),
        ["b"],
    ),
    "cuts thoughts": (TEMPLATE.replace("m.content", "m.content.split('|')[-1]") + PROMPT, chat("a", "hm|b"), ["b</s>"]),
    "calls": (
        TEMPLATE.replace("m.content", "m.tool_calls | tojson if m.tool_calls else m.content") + PROMPT,
        [*chat("a"), CALL, {"role": "tool", "content": "1"}, {"role": "assistant", "content": "b"}],
        ['[{"name": "f"}]</s>', "b</s>"],
    ),
    "prints thoughts": (
        TEMPLATE.replace("{{ m.content }}", "{{ m.reasoning_content }}{{ m.content }}") + PROMPT,
        [*chat("a"), {"role": "assistant", "content": "b", "reasoning_content": "hm, "}],
        ["hm, b</s>"],
    ),
    "weight 0": (
        TEMPLATE,
        [*chat("a"), {"role": "assistant", "content": "b", "weight": 0}, *chat("c", "d")],
        ["d</s>"],
    ),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_other_kinds_of_template(tmp_path, name):
    template, messages, expected = TEMPLATES[name]
    path = write(tmp_path / "a.jsonl", json_lines([{"messages": messages}]))
    assert [learned for _, learned in conversations(path, chat_tokenizer(tmp_path, template))] == [expected]


def test_a_template_prints_the_configured_day(tmp_path):
    spec = chat_tokenizer(tmp_path, "{{ strftime_now('%d %b %Y') }}" + TEMPLATE)
    path = write(tmp_path / "a.jsonl", json_lines(MESSAGES[:1]))
    for keys, day in (({}, "01 Jan 2025"), ({"chat_date": "2030-02-03"}, "03 Feb 2030")):
        assert load_tokenizer(spec).decode(conversations(path, spec, **keys)[0][0]).startswith(day)


@pytest.mark.parametrize(
    ("template", "words"),
    [("{{ ''.__class__.__mro__ }}", "unsafe"), ("{% if %}", "Cannot use the chat template"), ("", "no chat template")],
)
def test_unusable_templates(tmp_path, template, words):
    with pytest.raises(UserError, match=words):
        conversations(write(tmp_path / "a.jsonl", json_lines(MESSAGES)), chat_tokenizer(tmp_path, template))


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"text": "a"}, "no conversation"),
        ({"messages": "hello"}, "not a list"),
        ({"messages": ["hello"]}, "message 1 is 'hello'"),
        ({"messages": chat("a")}, "no message is the assistant's"),
        ({"messages": chat("a", None)}, "message 2' is null"),
        ({"messages": chat([{"type": "image"}], "b")}, "message 1' is of type dict"),
        ({"messages": chat("a", "\ud83d")}, "surrogate"),
        ({"conversations": [{"from": "narrator", "value": "a"}]}, "role 'narrator'"),
        ({"messages": chat("boom", "b")}, "template fails with 'No'"),
    ],
)
def test_a_bad_record_names_its_file_and_line(tmp_path, record, words):
    spec = chat_tokenizer(tmp_path, "{{ raise_exception('No') if messages[0].content == 'boom' }}" + TEMPLATE)
    with pytest.raises(UserError, match=rf"a\.jsonl, line 4, column 1: .*{words}"):
        conversations(write(tmp_path / "a.jsonl", json_lines(MESSAGES) + json.dumps(record)), spec)


@pytest.mark.parametrize("name", ["sharegpt.json", "completions.JSONL.gz", "messages.parquet"])
def test_chats_given_as_text_get_advice(tmp_path, name):
    with pytest.raises(UserError, match=r"data\.format=chat"):
        load(write(tmp_path / name, SAVED[name]))


@pytest.mark.parametrize(("policy", "words"), [("drop", "they were dropped"), ("truncate", "1 were truncated, and 1")])
def test_long_chats_are_counted_aloud(tmp_path, tokenizer, capsys, policy, words):
    long = [{"messages": chat("a", "b " * 99)}, {"messages": chat("a " * 99, "b")}]
    path = write(tmp_path / "a.jsonl", json_lines(long + MESSAGES * 30))
    main(
        ["prepare", f"data.path={path}", f"data.tokenizer={tokenizer}", "data.format=chat", f"data.long_chats={policy}"]
    )
    assert f"2 of 92 conversations were too long for data.seq_len=64: {words}" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"92 conversation\(s\) were too long for data\.seq_len=2"):
        load(path, tokenizer=tokenizer, format="chat")


def test_the_same_whole_chats_are_held_out_at_every_length(tmp_path, tokenizer):
    path = write(tmp_path / "a.jsonl", json_lines(MESSAGES * 8))
    for length in (64, 200):
        source = load(path, tokenizer=tokenizer, format="chat", seq_len=length)
        assert (source.train.tally.conversations, source.validation.tally.conversations) == (18, 6)


def test_packing_keeps_each_conversation_once_and_whole(monkeypatch):
    monkeypatch.setattr(packing, "_BLOCK", 77)
    sizes = random.Random(0).choices(range(2, 65), k=2000)
    cells = np.concatenate([[at | OPENS, *[at | LEARNED] * (size - 1)] for at, size in enumerate(sizes)]).astype(CELL)
    packed = Chats(np.concatenate([*packing.pack(cells, 64, False)], axis=None), 64)
    rows = list(map(packed.row, range(len(packed))))
    found = [part.tolist() for row in rows for part in np.split(row.inputs, np.flatnonzero(row.ends)[:-1] + 1)]
    assert sorted(found) == [[at] * size for at, size in enumerate(sizes)]
    assert packed.size == sum(sizes) > 0.95 * 64 * len(rows)


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ([*chat("a"), CALL], "line 1.*does not print the tool call of message 2"),
        ([{"role": "developer", "content": "x"}, *chat("a", "b")], "does not print the developer text of message 1"),
        ([*chat("a"), {"role": "assistant", "content": "b", "weight": 0}], "counts in the loss"),
    ],
)
def test_what_would_be_lost_in_the_template_is_refused(tmp_path, messages, words):
    template = TEMPLATE.replace("in messages", "in messages if m.role != 'developer'") + PROMPT
    path = write(tmp_path / "a.jsonl", json_lines([{"messages": messages}]))
    with pytest.raises(UserError, match=words):
        conversations(path, chat_tokenizer(tmp_path, template))


def test_a_prompt_and_completion_may_be_messages_saved_as_text(tmp_path, tokenizer):
    first, second = chat("a", "b")
    record = {"prompt": json.dumps([first]), "completion": json.dumps([second])}
    as_text, as_lists = (
        conversations(write(tmp_path / name, json_lines([each])), tokenizer)
        for name, each in (("a.jsonl", record), ("b.jsonl", {"messages": [first, second]}))
    )
    assert as_text == as_lists
