"""`moe sample`, against transformers on the export."""

import itertools
import shutil
import sys
from collections import Counter
from unittest import mock

import pytest
import torch
from tokenizers import decoders
from transformers import AutoModelForCausalLM, AutoTokenizer

from moe.commands.main import main
from moe.data.tokenizer import ByteTokenizer, load_tokenizer
from moe.errors import UserError
from moe.model import generation
from moe.model.generation import Sampling, generate
from tests.data.corpora import PROSE, train_tokenizer, write
from tests.support import train

CONTEXT = 16


@pytest.fixture(scope="module", params=["bytes", "bpe"])
def folder(request, tmp_path_factory):
    """Holds `run` and its `export`. Large initial weights make each token depend on the whole context."""
    folder = tmp_path_factory.mktemp(request.param)
    overrides = [f"data.path={write(folder / 'text.txt', PROSE)}", "model.init_std=0.3", "trainer.max_steps=1"]
    if request.param == "bpe":
        tokenizer = train_tokenizer(folder)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.save(str(folder / "tokenizer.json"))
        overrides += [f"data.tokenizer={folder}", "model.vocab_size=640"]
    train(folder / "run", *overrides)
    main(["export", str(folder / "run"), str(folder / "export")])
    return folder


@pytest.fixture
def sample(capsys):
    def run(source, *options):
        capsys.readouterr()
        main(["sample", str(source), "--tokens", "8", *options])
        return capsys.readouterr().out.removesuffix("\n")

    return run


@pytest.mark.parametrize("prompt", ["def é", "", "A prompt that is far longer than the context of 16 tokens, 日本語"])
def test_greedy_text_is_transformers(folder, sample, prompt):
    tokenizer = AutoTokenizer.from_pretrained(folder / "export")
    model = AutoModelForCausalLM.from_pretrained(folder / "export", experts_implementation="eager")
    padding = list(range(len(tokenizer), model.config.vocab_size))
    ids = tokenizer(prompt or "\n", return_tensors="pt").input_ids
    for _ in range(8):
        window = model.generate(ids[:, -CONTEXT:], max_new_tokens=1, do_sample=False, suppress_tokens=padding or None)
        ids = torch.cat([ids, window[:, -1:]], 1)
    expected = tokenizer.decode(ids[0]).removeprefix("\n")
    for source in ("run", "run/checkpoints/step-00000001", "export"):
        assert sample(folder / source, "--prompt", prompt, "--temperature", "0", "--cpu") == expected


def test_the_seed_fixes_the_text(folder, sample):
    run = folder / "export"
    assert sample(run, "--seed", "1") == sample(run, "--seed", "1") != sample(run, "--seed", "2")
    assert sample(run, "--top-k", "1") == sample(run, "--temperature", "1e-320") == sample(run, "--temperature", "0")


def test_it_stops_at_the_end_of_text(folder, sample, monkeypatch):
    tokenizer = load_tokenizer(str(folder / "export"))
    script = iter([*tokenizer.encode("日"), tokenizer.end_of_text, *tokenizer.encode("unread")])
    monkeypatch.setattr(generation, "predictor", lambda *_: lambda *_: torch.eye(640)[next(script)])
    assert sample(folder / "export", "--prompt", "a", "--temperature", "0") == "a日"


def test_a_text_too_long_for_the_device_is_explained(folder, sample, monkeypatch):
    monkeypatch.setattr(generation, "predictor", lambda *_: mock.Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(SystemExit, match=r"do not fit the free memory .* Add --cpu"):
        sample(folder / "export")


def test_a_terminal_gets_no_control_character(folder, sample, monkeypatch):
    assert sample(folder / "export", "--prompt", "\x1b[2J").startswith("\x1b[2J")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert sample(folder / "export", "--prompt", "\x1b[2J").startswith("\\x1b[2J")


@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be brief."}]])
def test_a_chat_is_answered_as_transformers_answers_it(folder, sample, tmp_path, system):
    shutil.copytree(folder / "export", tmp_path, dirs_exist_ok=True)
    with pytest.raises(SystemExit, match="has no chat template"):
        sample(tmp_path, "--chat", "--prompt", "Hi")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="eager")
    model.config.max_position_embeddings = 128
    tokenizer.chat_template = (
        "{{ strftime_now('%Y') }}{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    (tmp_path / "chat_template.jinja").write_text(tokenizer.chat_template)
    model.config.save_pretrained(tmp_path)
    messages = [*system, {"role": "user", "content": "Hi"}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    padding = list(range(len(tokenizer), model.config.vocab_size))
    answer = model.generate(ids, max_new_tokens=8, do_sample=False, suppress_tokens=padding or None)[0, ids.shape[1] :]
    flags = [f"--system={message['content']}" for message in system]
    printed = sample(tmp_path, "--chat", "--prompt", "Hi", "--temperature", "0", "--cpu", *flags)
    assert printed and printed == tokenizer.decode(answer).removesuffix(tokenizer.eos_token)


@pytest.mark.gpu
def test_it_samples_on_the_gpu(folder, sample):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert sample(folder / "run", "--prompt", "a", "--seed", "1") == sample(folder / "run", "--prompt=a", "--seed=1")
    assert torch.cuda.max_memory_allocated() > before


def draw(logits, count, *sampling):
    return Counter(itertools.islice(generate(lambda *_: logits, [0], 1, Sampling(*sampling)), count))


@pytest.mark.parametrize(
    ("top_k", "top_p", "weights"),
    [(None, 1, [1, 9, 4]), (99, 0.95, [1, 9, 4]), (2, 1, [0, 9, 4]), (None, 0.7, [0, 9, 4]), (2, 0.68, [0, 9, 0])],
)
def test_draws_follow_the_tempered_softmax(top_k, top_p, weights):
    counts = draw(torch.tensor([1.0, 3.0, 2.0]).log(), 2000, 0.5, top_k, top_p)
    assert set(counts) == {token for token in range(3) if weights[token]}
    assert [counts[token] / 2000 for token in range(3)] == pytest.approx([w / sum(weights) for w in weights], abs=0.03)


def test_a_diverged_model_is_refused():
    with pytest.raises(UserError, match="not finite"):
        draw(torch.full((3,), torch.nan), 1, 0, None)


def test_characters_stream_whole_and_invalid_bytes_are_replaced():
    pieces = ByteTokenizer().decode_stream(list(b"x"), [*"日é".encode(), 0x80, ord("a"), 0xE6])
    assert list(pieces) == ["日", "é", "\ufffda", "\ufffd"]


def test_a_pretrained_tokenizer_keeps_its_first_token_and_its_spaces(tmp_path):
    inner = train_tokenizer(tmp_path, style="llama")
    inner.decoder = decoders.Metaspace()
    inner.save(str(tmp_path / "tokenizer.json"))
    tokenizer = load_tokenizer(str(tmp_path))
    assert tokenizer.encode_prompt("the") == inner.encode("the").ids == [1, *tokenizer.encode("the")]
    assert "".join(tokenizer.decode_stream(tokenizer.encode("the"), tokenizer.encode("end"))) == " end"


def test_a_model_without_a_tokenizer_is_refused(folder, sample, tmp_path):
    shutil.copy(folder / "export" / "config.json", tmp_path)
    with pytest.raises(SystemExit, match=r"has no tokenizer\.json"):
        sample(tmp_path)


@pytest.mark.parametrize(
    "option",
    [
        "--tokens=0",
        "--temperature=-1",
        "--temperature=nan",
        "--top-k=0",
        "--top-p=0",
        "--chat",
        "--system=a",
        "--seed=-1",
        "--prompt=\udcff",
    ],
)
def test_a_bad_option_is_named(sample, option):
    with pytest.raises(SystemExit, match=f"Error: {option.partition('=')[0]} "):
        sample("unread", option)
