"""Programs written against a release keep working, and what it stored opens whole. record.py made the archives."""

import json
import shutil
import tarfile
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

from moe.commands.hydra_app import compose
from moe.commands.main import main
from moe.data import corpus
from moe.interop import transformers
from tests.release import record
from tests.support import assert_close, read_rows, without_timing

ONE_PROCESS = ["parallel=single", "trainer.devices=1"]


@pytest.fixture(scope="module", params=sorted(Path(__file__).parent.glob("*.tar.xz")), ids=lambda path: path.name)
def unpacked(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(request.param) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(autouse=True)
def in_a_copy(unpacked, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(unpacked, tmp_path / "release"))
    monkeypatch.setenv("MOE_CACHE", "cache")


def facts(name):
    return json.loads(Path("facts.json").read_text())[name]


def tensors(name):
    return torch.load("tensors.pt")[name]


def assert_same_rows(folder, expected):
    for row, old in zip(read_rows(folder), without_timing(expected), strict=True):
        assert_close({name: row[name] for name in old}, old)


@pytest.mark.parametrize("run", record.RUNS)
def test_a_stored_run_resumes_in_its_folder(run):
    expected = read_rows(run)
    shutil.rmtree(f"{run}/checkpoints/step-00000004")
    main(["train", *record.RUNS[run].split(), *ONE_PROCESS, f"resume={run}"])
    assert_same_rows(run, expected)
    assert_close(record.logits_of(run), tensors("logits")[run])


@pytest.mark.parametrize("run", record.RUNS)
def test_the_same_command_gives_the_same_run(run):
    main(["train", *record.RUNS[run].split(), "hydra.run.dir=again"])
    assert_same_rows("again", read_rows(run))
    assert read_rows("again")[-1].keys() >= read_rows(run)[-1].keys()
    old, new = (json.loads(Path(folder, "summary.json").read_text()) for folder in (run, "again"))
    assert new.keys() >= old.keys()


def test_a_run_whose_tokenizer_is_now_read_in_full_resumes_with_its_checkpoints_copy():
    expected, overrides = read_rows("tokenizer"), [*record.RUNS["tokenizer"].split(), "resume=tokenizer"]
    shutil.rmtree("tokenizer/checkpoints/step-00000004")
    Path("tokenizer/added_tokens.json").write_text('{"sum of": 280}')  # which the release did not read
    with pytest.raises(SystemExit, match=r"Copy the two tokenizer\*\.json files"):
        main(["train", *overrides])
    Path("copy").mkdir()
    for file in Path("tokenizer/checkpoints/step-00000002").glob("tokenizer*.json"):
        shutil.copy(file, "copy")
    main(["train", *overrides, "data.tokenizer=copy"])
    assert_same_rows("tokenizer", expected)


def test_an_old_run_and_a_new_seed_of_it_are_one_setting(capsys):
    main(["train", *record.RUNS["adamw"].split(), "seed=1", "hydra.run.dir=sweep/new"])
    shutil.move("adamw", "sweep/old")
    capsys.readouterr()
    main(["report", "sweep"])
    output = capsys.readouterr().out
    assert "±" in output and "Left out" not in output


@pytest.mark.parametrize("run", record.RUNS)
def test_a_stored_run_loads_samples_and_exports(run):
    main(["export", run, "exported"])
    for source in (run, "exported"):
        assert_close(record.logits_of(source), tensors("logits")[run])
    assert record.sampled(run) == facts("samples")[run]


@pytest.mark.parametrize("run", ["adamw", "tokenizer"])
def test_the_token_cache_is_read_and_not_made_again(run, monkeypatch):
    monkeypatch.setattr(corpus, "encode_files", lambda *_: (pytest.fail("tokenized again") for _ in range(1)))
    manifest = json.loads(Path(run, "checkpoints/step-00000004/manifest.json").read_text())
    assert corpus.load_corpus(compose(record.RUNS[run].split()).data).fingerprint == manifest["data_fingerprint"]


def test_the_python_interface_computes_the_same():
    expected = tensors("layer")
    expected["output"][1, 4:] = 0  # the release let padding through the shared experts, and so into their gradients
    for layer in (record.make_layer(), torch.load("layer.pt", weights_only=False)):
        assert_close(record.layer_results(layer), expected)
    assert_close(record.megatron_results(), tensors("megatron"))
    assert set(transformers.register()) >= set(facts("implementations"))


def test_arguments_and_flags_stay():
    signatures, flags = record.signatures(), record.flags()
    for name, old in facts("signatures").items():
        positional = [each for each in old if each[1] != "KEYWORD_ONLY"]
        assert signatures[name][: len(positional)] == positional
        assert all(each in signatures[name] for each in old)
        assert all("_empty" not in each[2] for each in signatures[name] if each not in old)  # new ones are optional
    for name, old in facts("flags").items():
        assert set(flags[name]) >= set(old)


# docs/recipes.md tells of these.
RETUNED = {
    **dict.fromkeys(("recipe=mixtral_8x7b", "recipe=olmoe_1b_7b"), "data.tokenizer"),
    **dict.fromkeys(("recipe=deepseek_v3", "recipe=glm45_355b", "recipe=glm45_air"), "data.tokenizer data.micro_batch"),
    "recipe=qwen3_30b": "data.tokenizer balance.global_counts model.recompute trainer.cuda_graph",
}


def test_the_same_overrides_compose_the_same_config():
    for overrides, old in facts("configs").items():
        new = asdict(compose(overrides.split()))
        old["trainer"]["cuda_graph"] = "auto"  # which changes the speed, and no result
        if old["trainer"]["grad_precision"] == "bf16":  # a recipe's wish, which was dropped where it could not be had
            old["trainer"]["grad_precision"] = "auto"
        old["parallel"]["dispatcher"] = "auto"  # likewise
        for key in RETUNED.get(overrides.partition(" ")[0], "").split():
            group, name = key.split(".")
            del old[group][name]
        for group, keys in old.items():
            kept = {key: new[group][key] for key in keys} if isinstance(keys, dict) else new[group]
            assert kept == keys, overrides


def test_a_stored_run_begins_a_new_stage_at_its_place_in_the_data():
    """As a mix of its one corpus, it must see what it would have seen."""
    expected, overrides = read_rows("adamw"), record.RUNS["adamw"].split()
    mix = ["data.path=null", f"+data.mix.all.path={compose(overrides).data.path}", "data.new_stage=true"]
    main(["train", *overrides, *mix, "resume=adamw/checkpoints/step-00000002", "hydra.run.dir=staged"])
    assert_same_rows("staged", expected)
