"""What a run that fails says about going on is true."""

import shlex
import shutil
from pathlib import Path

import pytest
from lightning import Callback

from moe.commands.main import main
from moe.runs.paths import checkpoints_in
from moe.training.launch import ranks
from tests.runs.stored import zero_some_bytes
from tests.support import SMALL, read_summary, train

# The weights grow by orders of magnitude with each step, and the first steps are still saved.
DIVERGING = ["optim.lr=1e4", "optim.weight_decay=1", "trainer.max_steps=6", "trainer.checkpoint_every=2"]


class FailsInStepThree(Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 2:
            raise ZeroDivisionError


@pytest.fixture(scope="module")
def damaged(tmp_path_factory):
    """In its tensors, which shows only after the resumed run has claimed its folder."""
    folder = tmp_path_factory.mktemp("damaged")
    train(folder, "trainer.max_steps=2")
    (only,) = checkpoints_in(folder)
    zero_some_bytes(only / "__0_0.distcp")
    return folder


@pytest.mark.parametrize(
    ("folder", "resume"), [("run", "run"), ("run", "auto"), ("run", "run/checkpoints/step-00000002"), ("new", "run")]
)
def test_a_damaged_checkpoint_is_not_offered_as_the_way_on(damaged, tmp_path, monkeypatch, capsys, folder, resume):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(damaged, "run")
    with pytest.raises(SystemExit, match="is damaged"):
        train(folder, f"resume={resume}")
    output = capsys.readouterr().out
    assert "take an earlier one or start anew" in output and "To go on" not in output and "newest" not in output


def test_a_checkpoint_that_replaced_a_damaged_one_is_offered(tmp_path, capsys):
    train(tmp_path, "trainer.max_steps=2", "trainer.checkpoint_every=1", "trainer.keep_checkpoints=null")
    zero_some_bytes(checkpoints_in(tmp_path)[-1] / "__0_0.distcp")
    failing = "+callbacks.fail._target_=tests.training.test_advice.FailsInStepThree"
    with pytest.raises(ZeroDivisionError):
        main(["train", f"resume={tmp_path}", "trainer.max_steps=4", failing])
    assert "is of step 2. To go on, first mend the cause" in capsys.readouterr().out


@pytest.mark.parametrize("in_a_sweep", [False, True])
def test_after_a_divergence_the_advised_command_goes_on(tmp_path, monkeypatch, capsys, in_a_sweep):
    monkeypatch.setattr(ranks, "_spawn", lambda work, config: work(config))
    where = ["-m", f"hydra.sweep.dir={tmp_path}/a b"] if in_a_sweep else [f"hydra.run.dir={tmp_path}/a b/0"]
    with pytest.raises(SystemExit):
        main(["train", *where, *SMALL, *DIVERGING])
    output = capsys.readouterr().out
    assert "first mend the cause of the error" in output and "KEY=VALUE" in output
    (line,) = (each for each in output.splitlines() if "moe train resume=" in each)
    command = shlex.split(line[line.index("train resume=") :].removesuffix(" KEY=VALUE"))

    with pytest.raises(SystemExit, match="diverged"):
        main(command)
    assert "To go on" not in capsys.readouterr().out
    main([*command, "optim.lr=1e-9"])
    assert read_summary(Path(tmp_path, "a b", "0"))["step"] == 6
