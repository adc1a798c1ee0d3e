"""What a command line composes, and that `--cfg job` prints it."""

import json
import operator
import shutil
from dataclasses import asdict

import pytest
import yaml
from hydra.core.hydra_config import HydraConfig

import moe
from moe.commands.hydra_app import ROOT, compose, run_hydra, to_config
from moe.commands.main import main
from moe.config.stored import dotted_keys
from tests.commands.stored_runs import rewrite_config
from tests.support import SMALL, finish, start, train

RECIPES = sorted(file.stem for file in (ROOT / "recipes").glob("*.yaml"))
GROUPS = {
    folder.name: sorted(file.stem for file in folder.glob("*.yaml"))
    for folder in sorted((ROOT / "conf").iterdir())
    if any(folder.glob("*.yaml"))
}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def printed(capsys):
    def run(*arguments):
        capsys.readouterr()
        main(["train", *arguments, "--cfg", "job"])
        return yaml.safe_load(capsys.readouterr().out)

    return run


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    block = ["model.dense_layers=0", "model.rotary_fraction=1", "model.qk_norm=projection", "model.qkv_bias=false"]
    train(folder / "run", "moe=olmoe", *block, "trainer.max_steps=1")
    main(["export", str(folder / "run"), str(folder / "hub")])
    return folder


def jobs(*arguments):
    """The configs that `moe train` would train, without training them."""
    configs = []
    run_hydra(lambda composed: configs.append(to_config(composed, HydraConfig.get().overrides.task)), arguments)
    return configs


def assert_recorded(shown, folder):
    shown, recorded = dotted_keys(shown), dotted_keys(json.loads((folder / "run.json").read_text())["config"])
    assert shown.keys() == recorded.keys()
    decided = [key for key, value in shown.items() if value != "auto"]
    assert {key: repr(shown[key]) for key in decided} == {key: repr(recorded[key]) for key in decided}


@pytest.mark.parametrize(
    ("overrides", "key", "value"),
    [
        ("recipe=qwen3_30b parallel=fsdp", "parallel.ep", 1),
        ("recipe=qwen3_30b parallel=ep", "parallel.ep", 8),
        ("recipe=shakespeare moe=mixtral", "moe.num_experts", 8),
        ("recipe=shakespeare moe=mixtral moe.num_experts=4", "moe.num_experts", 4),
        ("recipe=shakespeare moe=glm45", "topk.k", 8),
        ("recipe=shakespeare moe=olmoe balance=none", "balance.z_coeff", 0),
        ("recipe=glm45_2b model=tiny", "model.hidden", 128),
    ],
)
def test_a_typed_group_wins_over_a_recipe(overrides, key, value):
    assert operator.attrgetter(key)(compose(overrides.split())) == value


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.slow
def test_cfg_job_prints_what_a_recipe_runs_with_every_group_typed(recipe, printed):
    """The recipes take turns, so that between them they meet every option."""
    turn = RECIPES.index(recipe)
    typed = [f"{group}={options[turn % len(options)]}" for group, options in GROUPS.items()]
    fitting = ["init_from=null", "trainer.devices=2", "trainer.num_nodes=2", "parallel.ep=1", "topk.group_score_top=1"]
    arguments = [f"recipe={recipe}", *typed, *fitting, "topk.k=2", "seed=0", "model.kv_heads=null", "data.path=text"]
    assert printed(*arguments) == asdict(jobs(*arguments)[0])


@pytest.mark.parametrize("group", GROUPS)
def test_cfg_job_prints_what_a_recipe_runs_with_one_group_typed(group, printed):
    arguments = ["recipe=qwen3_30b", f"{group}={GROUPS[group][0]}"]
    assert [printed(*arguments)] == list(map(asdict, jobs(*arguments)))


def test_cfg_job_is_the_config_in_run_json(printed, trained, tmp_path):
    small = [each for each in SMALL[1:] if not each.startswith("moe.")]
    arguments = [
        "recipe=shakespeare",
        "moe=olmoe",
        *small,
        "trainer.max_steps=1",
        "trainer.precision=32",
        "optim.eps=1",
    ]
    main(["train", *arguments, "hydra.run.dir=2025.10"])
    assert_recorded(shown := printed(*arguments), tmp_path / "2025.10")
    assert (shown["moe"]["num_experts"], shown["topk"]["k"]) == (64, 8)

    train(tmp_path / "tuned", f"init_from={trained}/hub")
    assert_recorded(shown := printed(*SMALL, f"init_from={trained}/hub"), tmp_path / "tuned")
    assert (shown["router"]["score"], shown["balance"]["z_coeff"]) == ("softmax", 1e-3)


def test_cfg_job_prints_a_config_that_would_not_run_and_says_why(capsys):
    main(["train", "recipe=continue_pretraining", "--cfg", "job"])
    output = capsys.readouterr()
    assert yaml.safe_load(output.out)["optim"]["lr"] == 2e-5 and "would not run: init_from needs" in output.err


def test_a_sweeps_params_count_as_typed(tmp_path, printed):
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe/mine.yaml").write_text(
        "# @package _global_\nbalance: {aux_coeff: 0.5}\n"
        "hydra:\n  mode: MULTIRUN\n  sweeper:\n    params:\n      balance: none,aux\n      data.path: 2025.10\n"
    )
    arguments = ["recipe=mine", "--config-dir", "."]
    configs = jobs(*arguments)
    assert [(each.balance.aux_coeff, each.data.path) for each in configs] == [(0, "2025.10"), (0.01, "2025.10")]
    assert [printed(*arguments), printed(*arguments, "balance=aux")] == list(map(asdict, configs))


def test_a_typed_balance_wins_over_a_copied_recipe_and_the_stored_family(trained, tmp_path):
    (tmp_path / "recipe").mkdir()
    text = (ROOT / "recipes/continue_pretraining.yaml").read_text()
    (tmp_path / "recipe/copy.yaml").write_text(text.replace("balance:\n", "balance:\n  z_coeff: 0.5\n"))
    arguments = ["recipe=copy", "--config-dir", ".", f"init_from={trained}/hub"]
    strengths = operator.attrgetter("balance.aux_coeff", "balance.z_coeff")
    assert strengths(compose(arguments)) == (1e-4, 0.5)  # the family was not typed, so its z-loss stays under
    assert strengths(compose([*arguments, "balance=none"])) == (0, 0)


@pytest.mark.parametrize("name", ["2025.10", "2024_01", "2024", "true", "1e3", "-0", "nan", "é (1).txt", "it's"])
def test_a_name_is_text_as_typed(name):
    keys = ["data.path", "data.tokenizer", "data.text_field", "resume", "logger.run_name", "logger.notes"]
    assert operator.attrgetter(*keys)(compose([f"{key}={name}" for key in keys])) == (name,) * len(keys)


def test_names_in_lists_and_sweeps_are_text_as_typed():
    config = compose(["data.path=[2025.10, 7,'1e3',é]", "logger.tags=[true,1.0]"])
    assert (config.data.path, config.logger.tags) == (["2025.10", "7", "1e3", "é"], ["true", "1.0"])
    assert [each.data.path for each in jobs("-m", "data.path=1.10,é,[true],null")] == ["1.10", "é", ["true"], None]
    assert [each.data.path for each in jobs("-m", "data.path=choice(1.10,1.1)")] == ["1.10", "1.1"]


def test_escaped_text_is_not_interpolated(monkeypatch, printed):
    monkeypatch.setenv("X", "value")
    typed = [r"+logger.run_name=\${oc.env:X}", "logger.notes=${oc.env:X}"]
    for logger in (asdict(compose(typed).logger), asdict(jobs("-m", *typed)[0].logger), printed(*typed)["logger"]):
        assert (logger["run_name"], logger["notes"]) == ("${oc.env:X}", "value")


def test_a_stored_config_is_only_data(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("X", "value")

    def change(config):
        config["data"]["tokenizer"] = "a/${oc.env:X}"
        config |= {"plugins": ["no_such_module"], "callbacks": {"a": {"_target_": "no.Such"}}}

    rewrite_config(shutil.copytree(trained / "run", tmp_path / "run"), change)
    config = compose(["init_from=run"])
    assert (config.data.tokenizer, config.plugins, config.callbacks) == ("a/${oc.env:X}", [], {})


@pytest.mark.parametrize(
    ("overrides", "names"),
    [
        ("", ["wandb"]),
        ("logger=none", []),
        ("logger=[csv,wandb]", ["csv", "wandb"]),
        ("logger=[none,tensorboard]", ["tensorboard"]),
        ("logger.name=csv", ["csv"]),
        ("logger.name=[csv,tensorboard,csv]", ["csv", "tensorboard"]),
        ("logger=[csv,wandb] logger.name=csv", ["csv"]),
    ],
)
def test_loggers(overrides, names):
    assert compose(overrides.split()).logger.names == names


def test_automatic_devices_are_the_machines_or_the_launchers(monkeypatch):
    monkeypatch.setattr("moe.training.launch.devices.count_devices", {"cuda": 4, "cpu": 1}.get)
    on_gpus = ["trainer.devices=auto", "trainer.accelerator=gpu"]
    assert operator.attrgetter("devices", "accelerator")(compose(on_gpus).trainer) == (4, "cuda")
    assert compose(["trainer.devices=auto", "trainer.accelerator=cpu"]).trainer.devices == 1
    for name, value in {"WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "2", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    assert operator.attrgetter("devices", "num_nodes")(compose(on_gpus).trainer) == (2, 4)


@pytest.mark.parametrize(
    ("sweep", "words"),
    [
        ("seed=range(100000)", "more than 1,000 jobs"),
        (f"seed=shuffle(range({10**30}))", "more than 1,000 jobs"),
        ("optim.lr=range(0,1,1e-12)", "more than 1,000 jobs"),
        ("recipe=sweep_balance seed=range(201)", "more than 1,000 jobs"),
        ("seed=range(0)", "has no jobs"),
        ("seed=range(0,5,0)", "a step of 0"),
    ],
)
def test_a_sweep_that_cannot_be_run_is_refused_before_it_makes_a_folder(tmp_path, sweep, words):
    with pytest.raises(SystemExit, match=words):
        main(["train", "-m", *sweep.split()])
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("command", [[], ["train"], ["sample"]])
def test_the_version(command, capsys):
    main([*command, "--version"])
    assert capsys.readouterr().out == f"moe-recipes {moe.__version__}\n"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--cfg hydra", "output_subdir: null"),
        ("--cfg all --resolve", "dir: outputs/2"),
        ("--cfg job --package topk", "# @package topk\nk: 8"),
        ("--hydra-help", "--shell-completion"),
        ("--info defaults", "moe/glm45"),
    ],
)
def test_hydras_own_flags(flags, words):
    assert words in finish(start(*flags.split()))
