"""`resume=auto`, and `resume=RUN` with the run's own config."""

import json
import shutil
from dataclasses import asdict

import pytest
import yaml

from moe.commands.hydra_app import compose
from moe.commands.main import main
from moe.runs.paths import checkpoint_path, checkpoints_in, step_of
from tests.data.corpora import PROSE, train_tokenizer, write
from tests.runs.stored import EIGHT, read_manifest, tensor_files, write_manifest
from tests.support import SMALL, read_rows, read_summary, train, without_timing


def stop_after(folder, step):
    for path in checkpoints_in(folder):
        if step_of(path) > step:
            shutil.rmtree(path)
    (folder / "summary.json").unlink()


def edit_config(folder, group, **changes):
    described = json.loads((folder / "run.json").read_text())
    described["config"][group] |= changes
    (folder / "run.json").write_text(json.dumps(described))


def test_auto_starts_carries_on_and_rests(whole, tmp_path):
    folder, settings = tmp_path / "checkpoints", [*EIGHT, "trainer.keep_checkpoints=2", "resume=auto"]
    train(folder, *settings)
    assert [step_of(path) for path in checkpoints_in(folder)] == [6, 8]
    stop_after(folder, 6)
    rows = train(folder, *settings)
    assert without_timing(rows) == without_timing(read_rows(whole)) and rows == train(folder, *settings)
    with pytest.raises(SystemExit, match=r"other settings:\n  optim.lr=0.1 \(the folder has 0.003\)"):
        train(folder, *settings, "optim.lr=0.1")
    with pytest.raises(SystemExit, match="holds another run's checkpoints"):
        train(folder)
    assert len(train(folder, *settings, "trainer.max_steps=9")) == 9


def test_a_run_inside_a_link_called_checkpoints_resumes(copy, tmp_path):
    (tmp_path / "checkpoints").symlink_to(tmp_path)
    main(["train", f"resume={tmp_path / 'checkpoints' / copy.name}", "trainer.max_steps=9"])
    assert len(read_rows(copy)) == 9


def test_auto_does_not_train_past_a_callbacks_stop_that_lacks_its_summary(copy):
    stop_after(copy, 6)
    write_manifest(checkpoint_path(copy, 6), stopped_by="callback")
    assert len(train(copy, *EIGHT, "resume=auto")) == 6 and read_summary(copy)["stopped_by"] == "callback"


def test_a_folder_alone_resumes_with_its_own_config(whole, copy):
    stop_after(copy, 4)
    main(["train", f"resume={copy}"])
    assert without_timing(read_rows(copy)) == without_timing(read_rows(whole))
    assert tensor_files(checkpoint_path(copy, 8)) == tensor_files(checkpoint_path(whole, 8))


@pytest.mark.parametrize("source", ["", "checkpoints", "checkpoints/step-00000004"])
def test_what_is_typed_lies_on_top_and_auto_stays_auto(whole, capsys, source):
    typed = ["optim.lr=0.1", "balance=aux", "parallel=ep", "+optim.lr_scale.router=2", f"resume={whole / source}"]
    expected = asdict(compose([*SMALL, *EIGHT, *typed]))
    main(["train", *typed, "--cfg", "job"])
    assert yaml.safe_load(capsys.readouterr().out) == expected and expected["backend"]["name"] == "auto"


def test_weights_alone_do_not_push_out_the_full_checkpoints(copy):
    with pytest.raises(SystemExit, match="would delete every checkpoint that the run can resume from"):
        main(
            [
                "train",
                f"resume={copy}",
                "trainer.max_steps=9",
                "trainer.checkpoint=weights",
                "trainer.keep_checkpoints=1",
            ]
        )
    assert [step_of(path) for path in checkpoints_in(copy)] == [2, 4, 6, 8]


def test_the_best_checkpoint_is_not_chosen_across_stages(copy, tmp_path):
    stage = [f"resume={copy}", "trainer.max_steps=9", "data.seq_len=8", "data.new_stage=true", "trainer.keep_best=true"]
    with pytest.raises(SystemExit, match="Give the stage another"):
        main(["train", *stage])
    main(["train", *stage, f"hydra.run.dir={tmp_path / 'stage'}"])
    assert read_summary(tmp_path / "stage")["best_checkpoint"] == "checkpoints/step-00000009"


@pytest.mark.parametrize("change", ["source pruned", "written by version 0.1"])
def test_a_sweep_of_branches_is_repeated(copy, tmp_path, monkeypatch, capsys, change):
    monkeypatch.setattr("moe.training.launch.ranks._spawn", lambda work, config: work(config))
    source, job = checkpoint_path(copy, 6), tmp_path / "sweep/0"
    sweep = ["train", "-m", f"resume={source}", "optim.lr=0.001", f"hydra.sweep.dir={job.parent}"]
    main(sweep)
    if change == "source pruned":
        shutil.rmtree(source)
    else:
        described = json.loads((job / "run.json").read_text())
        old = {key: described[key] for key in ("format_version", "name", "overrides", "sweep", "config")}
        (job / "run.json").write_text(json.dumps(old))
    capsys.readouterr()
    main(sweep)
    assert "0 is finished, after step 8" in capsys.readouterr().out


def test_a_stored_config_is_data(copy, monkeypatch):
    monkeypatch.setenv("X", "value")
    edit_config(copy, "logger", notes="${oc.env:X}")
    edit_config(copy, "callbacks", theirs={"_target_": "theirs.Callback"})
    described = json.loads((copy / "run.json").read_text())
    described["config"]["plugins"] = ["theirs.py"]
    (copy / "run.json").write_text(json.dumps(described))
    config = compose([f"resume={copy}"])
    assert (config.logger.notes, config.callbacks, config.plugins) == ("${oc.env:X}", {}, [])


@pytest.mark.parametrize("how", ["alone", "auto"])
def test_a_fine_tune_resumes_after_its_source_is_deleted(tmp_path, how):
    train_tokenizer(tmp_path)
    write(tmp_path / "a.txt", PROSE)
    text, source, folder = f"data.path={tmp_path / 'a.txt'}", tmp_path / "source", tmp_path / "tuned"
    train(source, text, f"data.tokenizer={tmp_path / 'tokenizer.json'}", "model.layers=2", "trainer.max_steps=1")
    settings = [text, f"init_from={source}", "trainer.checkpoint_every=2", "resume=auto"]
    rows = train(folder, *settings)
    stop_after(folder, 2)
    with pytest.raises(SystemExit, match=r"another model:\n  init_from="):
        train(folder, *settings, f"init_from={shutil.copytree(source, tmp_path / 'other')}")
    shutil.rmtree(source)
    main(["train", f"resume={folder}"]) if how == "alone" else train(folder, *settings)
    assert without_timing(read_rows(folder)) == without_timing(rows)
    assert read_manifest(checkpoint_path(folder, 4))["config"]["init_from"] == str(source)
    assert read_rows(folder) == train(folder, *settings)
