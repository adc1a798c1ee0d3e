"""A run's folder is data, whoever wrote it and whatever has happened to it."""

import json
import shutil

import pytest

from moe.commands.main import main
from moe.runs.checkpoint import verify_checkpoint
from moe.runs.failure import read_failure
from moe.runs.paths import checkpoint_path, checkpoints_in, step_of
from tests.runs.stored import EIGHT, read_manifest, write_manifest, zero_some_bytes
from tests.support import read_rows, train

ONE_MORE = [*EIGHT, "trainer.max_steps=9"]


def test_links_are_replaced_and_their_targets_left_alone(copy, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "mine").write_text("mine")
    (copy / "tensorboard").mkdir()
    names = "report.html .run.json.partial .lock metrics.csv expert_load.json summary.json error.txt .error wandb.json"
    for name in names.split():
        (copy / name).unlink(missing_ok=True)
        (copy / name).symlink_to(outside / "mine")
    for name in ("stacks", "checkpoints/.step-1.partial", ".x.partial"):
        (copy / name).symlink_to(outside)
    (copy / "tensorboard/hparams.yaml").symlink_to(outside / "new")
    train(copy, *ONE_MORE, "logger=[csv,tensorboard]", f"resume={copy}")
    main(["report", str(copy)])
    assert {file.name: file.read_text() for file in outside.iterdir()} == {"mine": "mine"}
    assert not (copy / "report.html").is_symlink()


@pytest.mark.parametrize("name", ["checkpoints", "wandb", "tensorboard"])
def test_a_folder_that_leads_outside_is_refused(copy, tmp_path, name):
    (copy / name).mkdir(exist_ok=True)
    (copy / name).symlink_to((copy / name).rename(tmp_path / "outside"))
    with pytest.raises(SystemExit, match=f"{name} is a link"):
        train(copy, *ONE_MORE, f"resume={copy}")


def test_a_checkpoint_that_is_a_link_resumes_and_is_pruned_as_a_link(copy, tmp_path):
    link = checkpoint_path(copy, 8)
    link.symlink_to(link.rename(tmp_path / "archived"))
    assert len(train(copy, *ONE_MORE, "trainer.keep_checkpoints=1", f"resume={copy}")) == 9
    assert [step_of(path) for path in checkpoints_in(copy)] == [9] and verify_checkpoint(
        tmp_path / "archived"
    ).step == 8


def test_a_checkpoint_under_another_run_takes_none_of_its_rows(whole, tmp_path):
    other = tmp_path / "other"
    rows = train(other, "optim.lr=0.01")
    copied = shutil.copytree(checkpoint_path(whole, 8), checkpoint_path(other, 8))
    assert [row["step"] for row in train(tmp_path / "new", *ONE_MORE, f"resume={copied}")] == [9]
    with pytest.raises(SystemExit, match="was copied from another run"):
        train(other, *ONE_MORE, f"resume={other}")
    assert read_rows(other) == rows
    shutil.rmtree(checkpoint_path(other, 4))
    assert [row["step"] for row in train(other, *ONE_MORE, f"resume={other}")] == [9]
    assert (other / "metrics.jsonl.old-1").read_text().count("\n") == 4


@pytest.mark.parametrize(
    "text", ["[" * 100_000, '{"a":' * 500 + "1" + "}" * 500, "{}", '{"overrides": 3}'], ids=range(4)
)
def test_a_damaged_run_file_is_named_with_a_way_out(copy, text):
    (copy / "run.json").write_text(text)
    with pytest.raises(SystemExit, match=r"run.json is damaged.*move it away"):
        main(["train", f"resume={copy}"])


def test_a_run_goes_on_without_its_run_file_and_past_a_damaged_row(copy):
    (copy / "run.json").unlink()
    with (copy / "metrics.jsonl").open("a") as file:
        file.write("[" * 100_000 + "\n")
    main(["train", f"resume={copy}", "trainer.max_steps=9"])
    assert len(read_rows(copy)) == 9


@pytest.mark.parametrize(
    ("change", "words"), [({"novel": 1}, "novel is no key"), ({"hidden": "x"}, "hidden cannot be x")]
)
@pytest.mark.parametrize("command", ["train resume={}", "train init_from={}", "sample {}"])
def test_a_stored_config_that_does_not_fit_names_its_file(copy, command, change, words):
    config = read_manifest(checkpoint_path(copy, 8))["config"]
    write_manifest(checkpoint_path(copy, 8), config=config | {"model": config["model"] | change})
    with pytest.raises(SystemExit, match=f"manifest.json cannot be used: config.model.{words}"):
        main(command.format(copy).split())


@pytest.mark.parametrize("command", ["sample {} --tokens 1", "export {0} {0}/out"])
def test_damaged_weights_are_passed_over_by_every_reader(copy, capsys, command):
    with (checkpoint_path(copy, 8) / "__0_0.distcp").open("r+b") as file:
        file.write(bytes(64))
    main(command.format(copy).split())
    assert "step-00000008 is damaged" in capsys.readouterr().out


def test_when_every_checkpoint_is_damaged_nothing_is_lost(whole, copy):
    for path in checkpoints_in(copy):
        zero_some_bytes(path / "__0_0.distcp")
    with pytest.raises(SystemExit, match=r"Every checkpoint .* is damaged.*train again from the start"):
        train(copy, *ONE_MORE, "resume=auto")
    assert read_rows(copy) == read_rows(whole) and len(checkpoints_in(copy)) == 4


def test_the_users_own_error_file_is_kept_and_ours_is_cleared(tmp_path):
    mine, ours = tmp_path / "mine", tmp_path / "ours"
    mine.mkdir()
    (mine / "error.txt").write_text("my notes")
    for folder in (mine, ours):
        with pytest.raises(SystemExit, match="diverged"):
            train(folder, "optim.lr=1e30")
        assert "diverged" in read_failure(folder)
        train(folder, "trainer.max_steps=1")
        assert read_failure(folder) is None
    assert (mine / "error.txt").read_text() == "my notes" and not (ours / "error.txt").exists()


def test_the_report_tells_changed_tokens_apart_and_ignores_the_users_error_file(tmp_path, capsys):
    for seed in (0, 1):
        (tmp_path / "a.txt").write_text(f"text {seed} " * 1000)
        train(tmp_path / f"runs/{seed}", f"seed={seed}", f"data.path={tmp_path / 'a.txt'}", "trainer.max_steps=1")
    (tmp_path / "runs/0/error.txt").write_text("my notes")
    (tmp_path / "runs/1/expert_load.json").write_text("[" * 100_000)
    main(["report", str(tmp_path / "runs")])
    output = capsys.readouterr().out
    assert "a file changed" in output and "Left out" not in output and "expert_load.json is damaged" in output


def test_control_characters_in_a_name_do_not_reach_the_terminal(copy, tmp_path, capsys):
    folder = copy.rename(tmp_path / "a\x1b[2Jb")
    (checkpoint_path(folder, 8) / "manifest.json").write_text(json.dumps([]))
    with pytest.raises(SystemExit) as error:
        main(["train", f"resume={folder}", "seed=1"])
    shown = "".join(capsys.readouterr()) + str(error.value)
    assert "\x1b" not in shown and shown.count(r"a\x1b[2Jb") >= 2
