"""Naming a plug-in to a command. Each runs in its own process, since a registered name stays registered."""

from tests.commands.stored_runs import rewrite_config
from tests.support import finish, start, train

IDEAS = """
import pathlib, moe
pathlib.Path("imported").touch()
moe.register_selection("mine")(lambda scores, config: scores.topk(config.k).indices)
"""


def moe(folder, *arguments, status=0):
    return finish(start(*arguments, program=("-m", "moe"), cwd=folder), status)


def test_a_stored_runs_plugin_is_imported_only_when_it_is_named(tmp_path):
    (tmp_path / "ideas.py").write_text(IDEAS)
    train(tmp_path / "run", "trainer.max_steps=1")

    def change(config):
        config["topk"]["selection"], config["plugins"] = "mine", ["ideas.py"]

    rewrite_config(tmp_path / "run", change)
    refusal = moe(tmp_path, "sample", "run", status=1)
    assert "topk.selection=mine is unknown" in refusal and "--plugin FILE" in refusal
    assert not (tmp_path / "imported").exists()
    flags = ["--plugin", "ideas.py", "--plugin", "json"]
    assert moe(tmp_path, "sample", "run", "--prompt", "def", "--tokens", "1", *flags).startswith("def")
    assert "gone.py does not load" in moe(tmp_path, "export", "run", "out", "--plugin", "gone.py", status=1)


def test_overrides_take_one_plugin_without_brackets(tmp_path):
    (tmp_path / "ideas.py").write_text(IDEAS)
    output = moe(tmp_path, "train", "plugins=ideas.py", "topk.selection=mine", "--cfg", "job")
    assert "plugins:\n- ideas.py" in output and "would not run" not in output
