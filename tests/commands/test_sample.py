"""`moe sample`, against transformers on the export."""

import itertools
import shutil
from collections import Counter

import pytest
import torch
from tokenizers import decoders
from transformers import AutoModelForCausalLM, AutoTokenizer

from moe.commands.main import main
from moe.data.tokenizer import ByteTokenizer, load_tokenizer
from moe.errors import UserError
from moe.model.generation import generate
from moe.runs import stored_model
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
        assert sample(folder / source, "--prompt", prompt, "--temperature", "0") == expected


def test_the_seed_fixes_the_text(folder, sample):
    run = folder / "export"
    assert sample(run, "--seed", "1") == sample(run, "--seed", "1") != sample(run, "--seed", "2")
    assert sample(run, "--top-k", "1") == sample(run, "--temperature", "1e-320") == sample(run, "--temperature", "0")


def test_it_stops_at_the_end_of_text(folder, sample, monkeypatch):
    tokenizer = load_tokenizer(str(folder / "export"))
    script = iter([*tokenizer.encode("日"), tokenizer.end_of_text, *tokenizer.encode("unread")])
    monkeypatch.setattr(stored_model, "build_model", lambda _: lambda _: torch.eye(640)[next(script)][None, None])
    assert sample(folder / "export", "--prompt", "a", "--temperature", "0") == "a日"


def draw(logits, count, temperature, top_k):
    options = {"context": 1, "vocab_size": 3, "temperature": temperature, "top_k": top_k, "seed": 0}
    return Counter(itertools.islice(generate(lambda _: logits[None, None], [0], **options), count))


@pytest.mark.parametrize(("top_k", "weights"), [(None, [1, 9, 4]), (99, [1, 9, 4]), (2, [0, 9, 4])])
def test_draws_follow_the_tempered_softmax_without_the_padding(top_k, weights):
    counts = draw(torch.tensor([1.0, 3.0, 2.0, 100.0]).log(), 2000, 0.5, top_k)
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
    "option", ["--tokens=0", "--temperature=-1", "--temperature=nan", "--top-k=0", "--seed=-1", "--prompt=\udcff"]
)
def test_a_bad_option_is_named(sample, option):
    with pytest.raises(SystemExit, match=f"Error: {option.partition('=')[0]} "):
        sample("unread", option)
