"""A user's own recipes and options, in `--config-dir`."""

import json
import operator
import shutil

import pytest

from moe.commands.composition import files
from moe.commands.hydra_app import ROOT, compose
from moe.commands.main import main
from moe.errors import UserError
from tests.support import SMALL

HEADER = "# @package _global_\n"


@pytest.fixture
def own(tmp_path):
    """Writes a file, and gives the arguments that choose it."""

    def write(content, name="recipe/mine"):
        (file := tmp_path / f"{name}.yaml").parent.mkdir(exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return [name.replace("/", "="), "--config-dir", str(tmp_path)]

    return write


def test_a_recipe_of_ones_own(tmp_path):
    def with_recipe(text, *overrides):
        (tmp_path / "recipe").mkdir(exist_ok=True)
        (tmp_path / "recipe/mine.yaml").write_text(text)
        return ["recipe=mine", "--config-dir", str(tmp_path), *overrides]

    recipe = "# @package _global_\nbalance:\n  aux_coeff: 0.05\ntrainer:\n  max_steps: 1\n"
    assert compose(with_recipe(recipe)).balance.aux_coeff == 0.05
    assert compose(with_recipe(recipe, "balance=none")).balance.aux_coeff == 0
    main(["train", *with_recipe(recipe, *SMALL[1:], "balance=none", f"hydra.run.dir={tmp_path}/é (1)")])
    assert json.loads((tmp_path / "é (1)/run.json").read_text())["config"]["balance"]["aux_coeff"] == 0
    for text, words in (("seed: 1", "@package _global_"), ("seed: [1", "mine.yaml")):
        with pytest.raises(SystemExit, match=words):
            main(["verify", *with_recipe(text)])


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff# @package _global_\nseed: 3\n",
        "---\n# @package _global_\nseed: 3\n...\n",
        "# Café\n\n#@package _global_\nseed: 3",
        "%YAML 1.1\n--- # @package _global_\nseed: 3\n",
        "# @package _global_\r\nseed: 3\r\n",
    ],
)
def test_a_recipe_is_read_however_an_editor_saved_it(own, text):
    assert compose(own(text)).seed == 3


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (f"{HEADER}# café\nseed: 3".encode("cp1252"), "Save it as UTF-8"),
        (f"{HEADER}seed: 3".encode("utf-16"), "Save it as UTF-8"),
        (f"{HEADER}optim.lr: 3e-4", "Indent `lr:` under `optim:`"),
        (f"{HEADER}optim:\n  lr_scale.router: 0.1", "Indent `router:` under `lr_scale:`"),
        (f"{HEADER}optim:\n  lrr: 1", "Did you mean optim.lr"),
        (f"{HEADER}optim:\n\tlr: 1", "line 3"),
        (f"{HEADER}data:\n  path: 1.10\nseed: 1\nseed: 2", "line 5.*duplicate key seed"),
        (f"{HEADER}seed: 1\n---\nseed: 2", "single document"),
        (f"{HEADER}balance: none", "override /balance: OPTION"),
        (f"{HEADER}- seed", "key: value"),
        (f"{HEADER}resume: ${{a", "Cannot read"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(own, content, words):
    with pytest.raises(UserError, match=f"(?=.*mine.yaml).*{words}") as error:
        compose(own(content))
    assert len(str(error.value).splitlines()) == 1


def test_a_bad_file_among_the_built_in_recipes_harms_no_other(tmp_path, monkeypatch, capsys):
    shutil.copytree(ROOT / "recipes", tmp_path / "recipes")
    (tmp_path / "recipes/bad.yaml").write_text(HEADER, encoding="utf-16")
    monkeypatch.setattr(files, "ROOT", tmp_path)
    main(["train", "--help"])
    assert "recipe: bad, continue_pretraining" in capsys.readouterr().out
    assert compose(["recipe=smoke"]).trainer.max_steps == 4


def test_a_users_file_hides_the_built_in_one_of_its_name(own, tmp_path):
    config = compose(own(f"{HEADER}seed: 3", "recipe/smoke"))
    assert (config.seed, config.trainer.max_steps) == (3, 200)
    assert compose(["recipe=smoke", f"hydra.searchpath=['{tmp_path}']"]) == config
    balance = compose(own("aux_coeff: 0.5", "balance/aux")).balance
    assert (balance.aux_coeff, balance.scope) == (0.5, "global")
    with pytest.raises(UserError, match="includes itself"):
        compose(own(f"{HEADER}defaults: [smoke]", "recipe/smoke"))


def test_the_rest_of_a_users_folder_hides_nothing(own, tmp_path):
    (tmp_path / "config.yaml").write_text("another: program")
    (tmp_path / "plugins").mkdir()
    assert compose([*own(f"{HEADER}seed: 3"), "plugins=[json]"]).plugins == ["json"]


def test_a_users_typed_option_wins_over_a_recipe_with_what_it_inherits(own):
    option = own("defaults: [seq_aux, _self_]\nz_coeff: 0.25", "balance/mine")
    recipe = own(f"{HEADER}defaults:\n  - override /balance: mine\nbalance: {{aux_coeff: 0.5, z_coeff: 0.5}}")
    strengths = operator.attrgetter("balance.aux_coeff", "balance.z_coeff")
    assert strengths(compose(recipe)) == (0.5, 0.5)
    assert strengths(compose([*recipe, *option])) == (0.01, 0.25)


def test_names_in_a_recipe_are_text(own):
    text = "data: {path: [2025.10, 2024_01, no, 1e3], text_field: 010}\nlogger: {run_name: 1.50, tags: on}\nresume: ~"
    config = compose(own(HEADER + text))
    assert (config.data.path, config.data.text_field) == (["2025.10", "2024_01", "no", "1e3"], "010")
    assert (config.logger.run_name, config.logger.tags, config.resume) == ("1.50", ["on"], None)


def test_a_recipe_sets_what_the_command_line_sets(own):
    recipe = """
defaults:
  - override /logger: [csv, wandb]
  - override /callbacks: [early_stopping, lr_monitor]
  - override /debug: profile
plugins: json
balance:
  schedule:
    bias_rate: [[900, 1], [901, 0]]
optim:
  lr_scale: {router: 0.1}
  freeze: [router]
trainer:
  max_time: 11:30:00
callbacks:
  early_stopping: {patience: 5}
  mine: {_target_: ideas.Mine, every: 2}
"""
    typed = (
        "logger=[csv,wandb] callbacks=[early_stopping,lr_monitor] debug=profile plugins=json trainer.max_time=11:30:00 "
        "+balance.schedule.bias_rate=[[900,1],[901,0]] +optim.lr_scale.router=0.1 optim.freeze=[router] "
        "callbacks.early_stopping.patience=5 +callbacks.mine._target_=ideas.Mine +callbacks.mine.every=2"
    )
    config = compose(typed.split())
    assert compose(own(HEADER + recipe)) == config
    assert (config.logger.names, config.plugins, config.debug.profile_steps) == (["csv", "wandb"], ["json"], 3)
    assert config.balance.schedule == {"bias_rate": [[900, 1], [901, 0]]} and config.trainer.max_seconds == 41400
    assert (config.optim.lr_scale, config.optim.freeze) == ({"router": 0.1}, ["router"])
    assert list(config.callbacks) == ["early_stopping", "lr_monitor", "mine"]
    assert config.callbacks["early_stopping"]["patience"] == 5
    assert config.callbacks["mine"] == {"_target_": "ideas.Mine", "every": 2}


def test_a_mixs_path_in_a_recipe_is_text_and_a_new_source_needs_a_plus(tmp_path):
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe/mine.yaml").write_text("# @package _global_\ndata:\n  mix:\n    web:\n      path: 2025.10\n")
    assert compose(["--config-dir", str(tmp_path), "recipe=mine"]).data.sources[0].path == "2025.10"
    with pytest.raises(UserError, match=r"needs a plus: \+data.mix.web.path="):
        compose(["data.mix.web.path=web"])
