"""The commands in the README and in docs/, in their order on the page, shrunk."""

import json
import re
import runpy
import shlex
import shutil

import pytest

from moe.commands.hydra_app import compose
from moe.commands.main import main
from moe.training.launch import ranks as launch
from tests.data.corpora import PROSE, chat, chat_tokenizer, json_lines, train_tokenizer, write
from tests.hub.releases import GRANITE, SMOL, saved
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FIRST_READ = ("README", "tutorial")
NEEDS_AN_ACCELERATOR = {"backend=sonicmoe", "backend=triton", "backend=npu"}
SHORT = (
    "trainer.accelerator=cpu trainer.max_steps=1 data.seq_len=8 data.global_batch=4 data.micro_batch=1 "
    "data.max_val_tokens=8 logger=none"
)
NARROW = "model.hidden=32 model.layers=3 model.expert_width=8 model.heads=2 model.dense_width=32 model.vocab_size=null"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "bash")).replace("python train.py", "moe train").split("\n")
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def shrunk(words):
    keys = {word.partition("=")[0] for word in words}
    words = [re.sub(r"^trainer.devices=8$", "trainer.devices=2", word) for word in words]
    words = [re.sub(r"^trainer.max_steps=100$", "trainer.max_steps=1", word) for word in words]
    if words[0] == "eval":
        return [*words, "trainer.accelerator=cpu", "data.seq_len=256"]
    if words[0] != "train" or "--help" in words:
        return words
    more = [*SHORT.split(), "seed=0", *([] if "init_from" in keys else NARROW.split())]
    return words + [each for each in more if each.partition("=")[0] not in keys]


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    """Whatever the pages name. Folders stand in for the Hub's repositories."""
    folder = tmp_path_factory.mktemp("examples")
    for name in ("book.txt", "tinyshakespeare.txt", "corpus/a.txt"):
        write(folder / name, PROSE)
    write(folder / "corpus.jsonl", json.dumps({"text": PROSE}))
    write(folder / "chats.jsonl", json_lines({"messages": chat("Hi", "Hello")} for _ in range(20)))
    for name, family in {SMOL: "llama", GRANITE: "granitemoe"}.items():
        saved(family, folder / name, changes={"vocab_size": 600})
        chat_tokenizer(folder / name)
    shutil.copytree(ROOT / "docs", folder / "docs")
    write(folder / "ideas.py", blocks(ROOT / "docs/extending.md", "python")[0])
    write(folder / "mine/recipe/pretrain.yaml", blocks(ROOT / "docs/pretraining.md", "yaml")[0])
    (folder / "openai-community/gpt2").mkdir(parents=True)
    train_tokenizer(folder / "openai-community/gpt2")
    main(shrunk(["train", "moe.num_experts=16", f"hydra.run.dir={folder}/RUN"]))
    for name in ("FOLDER", "allenai/OLMoE-1B-7B-0125"):
        main(["export", str(folder / "RUN"), str(folder / name)])
    return folder


def within(folder, work, config):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return work(config)


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[] if page.stem in FIRST_READ else pytest.mark.slow) for page in PAGES if commands(page)],
    ids=lambda page: page.name,
)
def test_the_commands_work(page, examples, monkeypatch, on_ranks, own_parts):
    def on_ready_ranks(work, config):  # tests/training/test_launch.py starts real ones, which takes far longer
        devices = config.trainer.devices
        return on_ranks(devices, within, examples, work, config)[0] if devices > 1 else work(config)

    monkeypatch.setattr(launch, "_spawn", on_ready_ranks)
    monkeypatch.chdir(examples)
    for program, *words in commands(page):
        if program != "moe":
            assert all((ROOT / word).exists() for word in (program, *words) if word.startswith("scripts/"))
        elif NEEDS_AN_ACCELERATOR & set(words):
            compose(words[1:])
        else:
            try:
                main(shrunk(words))
            except SystemExit as exit:
                assert not exit.code, words


def test_the_first_sweep_turns_balancing_off_and_on_and_reports_as_the_tutorial_shows(examples, monkeypatch, capsys):
    tutorial = ROOT / "docs/tutorial.md"
    sweep, report = commands(tutorial)[-2:]
    assert commands(ROOT / "README.md")[-2:] == [sweep, report]
    monkeypatch.chdir(examples)
    main(shrunk(sweep[1:]))  # finds its jobs finished, if the pages have run
    configs = [json.loads(file.read_text())["config"] for file in (examples / report[2]).glob("*/run.json")]
    balanced = [any(each["balance"][key] for key in ("aux_coeff", "z_coeff", "bias_rate")) for each in configs]
    assert sorted(balanced) == [False] * 3 + [True] * 3
    capsys.readouterr()
    main(report[1:])
    header = blocks(tutorial, "console")[-1].splitlines()[0]
    assert header.split() in [line.split() for line in capsys.readouterr().out.splitlines()]


def test_the_front_page_leads_to_every_page():
    linked = set(re.findall(r"\(docs/(\w+\.md)\)", PAGES[0].read_text()))
    assert linked == {page.name for page in PAGES[1:]}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_page_of_keys_is_up_to_date():
    script = runpy.run_path(str(ROOT / "scripts/write_keys.py"))
    assert script["PAGE"].read_text() == script["page"](), "Run: python scripts/write_keys.py"


def test_the_layer_example_in_the_docs_trains():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "routing.md").read_text(), re.DOTALL)
    exec(code, scope := {})
    assert scope["layer"].router.gate.weight.grad.any() and scope["layer"].router.selection_bias.any()
