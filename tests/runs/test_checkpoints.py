import hashlib
import json
import os
import pickle
import random
import resource
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from filelock import FileLock

from moe import load_model
from moe.commands.hydra_app import compose
from moe.commands.main import main
from moe.errors import UserError
from moe.model.weights import load_weights
from moe.runs.checkpoint import saving, verify_checkpoint
from moe.runs.paths import checkpoint_path, checkpoints_in, step_of
from moe.runs.stored_model import open_model
from moe.training import run, strategy
from moe.training.building import materialize, outline_decoder
from moe.training.launch import shared_folder
from moe.training.launch.devices import resolve_device
from moe.training.module import LanguageModel
from moe.training.resolve import unplanned
from tests.ranks import CONTEXT
from tests.runs.stored import EIGHT, read_manifest, tensor_files, write_manifest, zero_some_bytes
from tests.support import SMALL, assert_close, read_rows, train, without_timing

LAYOUTS = {
    "single": "",
    "fsdp2": "trainer.devices=2",
    "ep2xfsdp2": "parallel=ep parallel.ep=2 trainer.devices=4",
    "hsdp2x2": "parallel=hsdp trainer.devices=4",
    "ep4": "parallel=ep trainer.devices=4",
}


def train_on(on_ranks, layout, folder, *overrides):
    config = resolve_device(compose([*SMALL, *EIGHT, *LAYOUTS[layout].split(), *overrides]))
    job = run.Job(folder, [])
    on_ranks(config.trainer.devices, run.train, job, config) if config.layout.sharded else run.train(job, config)
    return without_timing(read_rows(folder))


@pytest.mark.parametrize("layout", ["single", "ep2xfsdp2"])
def test_eight_steps_equal_four_and_four(on_ranks, tmp_path, layout):
    straight, resumed = tmp_path / "straight", tmp_path / "resumed"
    rows = train_on(on_ranks, layout, straight)
    assert train_on(on_ranks, layout, resumed, f"resume={checkpoint_path(straight, 4)}") == rows
    assert tensor_files(checkpoint_path(resumed, 8)) == tensor_files(checkpoint_path(straight, 8))


def test_a_run_moves_through_every_layout(on_ranks, whole, tmp_path):
    resume = []
    for layout, last in zip([*LAYOUTS, "single"], (2, 3, 4, 5, 6, 8), strict=True):
        rows = train_on(on_ranks, layout, tmp_path, f"trainer.max_steps={last}", "optim.decay_steps=8", *resume)
        resume = [f"resume={tmp_path}"]
    for row, expected in zip(rows, without_timing(read_rows(whole)), strict=True):
        assert_close({name: row[name] for name in expected}, expected)


def read_as_init_from(path, overrides):
    """The bytes that the system has read for this rank, and the weights."""

    def count():
        return int(Path("/proc/self/io").read_text().split()[1])

    config = unplanned(resolve_device(compose([*SMALL, *LARGER, *overrides])))
    model = outline_decoder(config, config.model.vocab_size)
    materialize(model, config, torch.device("cpu"), strategy.build_meshes(config.layout, "cpu"))
    before = count()
    open_model(str(path))  # as composing does
    load_weights(model, open_model(str(path)))
    read = count() - before
    return read, {name: tensor.detach().full_tensor() for name, tensor in model.named_parameters()}


LARGER = ["model.hidden=64", "model.expert_width=32", "trainer.max_steps=1"]


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="counts bytes through /proc")
def test_four_ranks_read_the_weights_once_and_nothing_else(on_ranks, tmp_path):
    train(tmp_path, *LARGER)
    expected = dict(load_model(tmp_path).named_parameters())
    for layout in ("ep4", "hsdp2x2"):
        overrides = [*LAYOUTS[layout].split(), f"init_from={tmp_path}"]
        counts, weights = zip(*on_ranks(4, read_as_init_from, tmp_path, overrides), strict=True)
        assert 1 <= sum(counts) / sum(each.nbytes for each in expected.values()) <= 1.5
        assert_close(weights[-1], expected, tolerance=0)


def test_damage_that_one_rank_meets_sends_all_to_the_checkpoint_before(on_ranks, whole, copy):
    zero_some_bytes(checkpoint_path(copy, 8) / "__0_0.distcp")
    rows = train_on(on_ranks, "fsdp2", copy, "trainer.max_steps=9", "optim.decay_steps=8", f"resume={copy}")
    assert_close(rows[7]["train/loss"], read_rows(whole)[7]["train/loss"])
    assert Path(f"{checkpoint_path(copy, 8)}.damaged-1").is_dir()


def with_its_own_disk(job, config):
    """The last rank's /proc/self/cwd is another folder, as a node's own disk is."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(job.folder / str(dist.get_rank()))
        patch.setattr(Path, "resolve", lambda path: path)
        patch.setattr(shared_folder, "_TRIES", 1)
        with pytest.raises(UserError) as error:
            run.train(run.Job(Path("/proc/self/cwd/run"), []), config)
    return str(error.value)


@pytest.mark.skipif(not Path("/proc/self/cwd").exists(), reason="gives one path two meanings through /proc")
def test_ranks_that_share_no_disk_are_refused_before_the_first_step(on_ranks, tmp_path):
    for rank in "01":
        (tmp_path / rank / "run").mkdir(parents=True)
    config = resolve_device(compose([*SMALL, "trainer.devices=2"]))
    for message in on_ranks(2, with_its_own_disk, run.Job(tmp_path, []), config):
        assert "not the same folder for rank 1" in message
    assert not list(tmp_path.glob("*/run/*"))


def losing_a_shard(job, config):
    real = saving._Save._checksums

    def checksums(self, folder, pieces):
        found = real(self, folder, pieces)
        (folder / "__1_0.distcp").unlink() if dist.get_rank() == 1 else None
        return found

    with pytest.MonkeyPatch.context() as patch, pytest.raises(UserError) as error:
        patch.setattr(saving._Save, "_checksums", checksums)
        run.train(job, config)
    return str(error.value)


def test_a_missing_shard_stops_the_run_and_nothing_is_published_or_pruned(on_ranks, whole, copy):
    settings = ["trainer.keep_checkpoints=1", "trainer.checkpoint_every=9", "trainer.max_steps=100000"]
    config = resolve_device(compose([*SMALL, *settings, "trainer.devices=2", "resume=auto"]))
    for message in on_ranks(2, losing_a_shard, run.Job(copy, settings), config):
        assert "does not see what rank 1 wrote" in message
    assert sorted(os.listdir(copy / "checkpoints")) == sorted(os.listdir(whole / "checkpoints"))  # noqa: PTH208


def test_a_run_resumed_by_its_folder_goes_on_there(whole, copy, tmp_path, monkeypatch):
    for step in (6, 8):
        shutil.rmtree(checkpoint_path(copy, step))
    with (copy / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "train/lo')
    monkeypatch.chdir(tmp_path)
    main(["train", *SMALL, *EIGHT, "resume=copy"])
    assert without_timing(read_rows(copy)) == without_timing(read_rows(whole))
    assert read_manifest(checkpoint_path(copy, 8))["wandb_id"] == read_manifest(checkpoint_path(whole, 8))["wandb_id"]
    assert os.listdir(tmp_path) == ["copy"]  # noqa: PTH208


@pytest.mark.parametrize(("step", "override", "same"), [(6, "", False), (8, "optim.lr=0.001", False), (8, "", True)])
def test_a_branch_gets_its_own_wandb_run(whole, tmp_path, step, override, same):
    train(tmp_path, "trainer.max_steps=9", f"resume={checkpoint_path(whole, step)}", *override.split())
    ids = [read_manifest(checkpoints_in(folder)[-1])["wandb_id"] for folder in (tmp_path, whole)]
    assert (ids[0] == ids[1]) == same


def test_pruning_takes_only_what_it_was_told_to(copy):
    protected = shutil.copytree(checkpoint_path(copy, 2), copy / "step-00000002")
    with pytest.raises(SystemExit, match="would delete some of its checkpoints"):
        train(copy, "trainer.max_steps=9", f"resume={copy}")
    train(copy, "trainer.max_steps=9", "trainer.keep_checkpoints=2", f"resume={copy}")
    assert [step_of(path) for path in checkpoints_in(copy)] == [8, 9] and verify_checkpoint(protected).step == 2


def test_resuming_a_finished_run_changes_nothing(whole, copy):
    assert train(copy, *EIGHT, f"resume={copy}") == read_rows(whole)
    assert (copy / "summary.json").read_text() == (whole / "summary.json").read_text()


DAMAGE = {
    "zeroed": lambda path: zero_some_bytes(path / "__0_0.distcp"),
    "truncated": lambda path: os.truncate(path / "__0_0.distcp", 1000),
    "nested manifest": lambda path: (path / "manifest.json").write_text("[" * 100_000),
    "manifest without a step": lambda path: write_manifest(path, step=None),
    "no index": lambda path: (path / ".metadata").unlink(),
    "no manifest": lambda path: (path / "manifest.json").unlink(),
    "cut manifest": lambda path: os.truncate(path / "manifest.json", 100),
    "edited manifest": lambda path: (path / "manifest.json").write_text(json.dumps(read_manifest(path) | {"step": 7})),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_named_and_passed_over(whole, copy, tmp_path, capsys, damage):
    newest = checkpoint_path(copy, 8)
    DAMAGE[damage](newest)
    with pytest.raises(SystemExit, match=f"{newest} is damaged"):
        train(tmp_path / "direct", *EIGHT, f"resume={newest}")
    assert without_timing(train(copy, *EIGHT, f"resume={copy}")) == without_timing(read_rows(whole))
    output = capsys.readouterr().out
    assert f"{newest} is damaged" in output and "after step 6" in output
    assert tensor_files(newest) == tensor_files(checkpoint_path(whole, 8)) and Path(f"{newest}.damaged-1").is_dir()


class TouchesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_loading_runs_no_code_from_the_file(copy, tmp_path):
    checkpoint, index = checkpoint_path(copy, 8), pickle.dumps(TouchesAFile(tmp_path / "ran"))
    (checkpoint / ".metadata").write_bytes(index)
    write_manifest(
        checkpoint, files=read_manifest(checkpoint)["files"] | {".metadata": hashlib.sha256(index).hexdigest()}
    )
    with pytest.raises(SystemExit, match="no checkpoint of ours holds"):
        train(copy, *EIGHT, "trainer.max_steps=9", f"resume={copy}")
    assert not (tmp_path / "ran").exists()


def test_a_later_format_is_refused_and_not_passed_over(copy):
    write_manifest(checkpoint_path(copy, 8), format_version=3)
    with pytest.raises(SystemExit, match="format version 3"):
        train(copy, *EIGHT, f"resume={copy}")


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("model.layers=4 topk.k=3", ["model.layers=4 (the checkpoint has 3)", "topk.k=3"]),
        ("data.path={text} data.global_batch=4", ["data.path=", "data.global_batch=4 (the checkpoint has 8)"]),
    ],
)
def test_another_model_or_other_data_is_refused(whole, tmp_path, overrides, words):
    (tmp_path / "other.txt").write_text("other text " * 100)
    with pytest.raises(SystemExit) as error:
        train(tmp_path / "run", *EIGHT, f"resume={whole}", *overrides.format(text=tmp_path / "other.txt").split())
    assert all(each in str(error.value) for each in words) and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("", "holds another run's checkpoints"),
        ("resume={whole}", "leaves nothing to train"),
        ("resume={whole} trainer.max_steps=9", "holds another run's checkpoints"),
        ("resume={copy}/checkpoints/step-00000004", "would overwrite"),
        ("resume={copy}/nothing", "does not exist"),
        ("resume={copy} trainer.max_steps=5", "trainer.max_steps=5 is below"),
    ],
)
def test_a_refused_run_touches_nothing(whole, copy, overrides, words):
    def contents():
        return {file: file.read_bytes() for file in copy.rglob("*") if file.is_file()}

    before = contents()
    with pytest.raises(SystemExit, match=words):
        train(copy, *EIGHT, *overrides.format(whole=whole, copy=copy).split())
    assert contents() == before


def test_two_runs_cannot_share_a_folder(tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(SystemExit, match="Another run is writing"):
        train(tmp_path)


def with_little_room(function, *arguments):
    """Files cannot grow past 50 kB on the last rank, so its writes fail part-way as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if not dist.is_initialized() or dist.get_rank() == dist.get_world_size() - 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        return function(*arguments)
    except ValueError as error:
        return str(error)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_loses_no_checkpoint(on_ranks, whole, copy):
    config = compose(
        [*SMALL, "trainer.devices=2", "trainer.max_steps=9", "trainer.keep_checkpoints=1", f"resume={copy}"]
    )
    for message in on_ranks(
        2, with_little_room, run.train, run.Job(copy, ["trainer.keep_checkpoints=1"]), resolve_device(config)
    ):
        assert "Could not write checkpoint" in message and "File too large" in message
    assert sorted(os.listdir(copy / "checkpoints")) == sorted(os.listdir(whole / "checkpoints"))  # noqa: PTH208
    assert verify_checkpoint(checkpoint_path(copy, 8)).step == 8


def terminated_during_step_three(job, config):
    real = LanguageModel.training_step

    def step(self, batch):
        if self.global_step == 2 and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return real(self, batch)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LanguageModel, "training_step", step)
        with pytest.raises(SystemExit) as error:
            run.train(job, config)
    return error.value.code


def test_sigterm_on_one_rank_stops_all_at_the_same_step(on_ranks, tmp_path):
    config = resolve_device(compose([*SMALL, "trainer.devices=2"]))
    assert on_ranks(2, terminated_during_step_three, run.Job(tmp_path, []), config) == [143, 143]
    assert [verify_checkpoint(path).step for path in checkpoints_in(tmp_path)] == [3]


def test_kill_9_never_loses_the_last_whole_checkpoint(tmp_path):
    folder, dice = tmp_path / "killed", random.Random(0)
    settings = ["trainer.checkpoint_every=1", "trainer.keep_checkpoints=1", "optim.decay_steps=8"]
    newest = 0
    for kill in range(6):
        resume = [f"resume={folder}"] if newest else []
        process = CONTEXT.Process(target=train, args=(folder, *settings, "trainer.max_steps=100000", *resume))
        process.start()
        try:
            while max(map(step_of, checkpoints_in(folder)), default=0) <= newest and process.is_alive():
                time.sleep(0.01)
            newest += 1
            if kill % 2:
                time.sleep(dice.uniform(0, 0.3))
            else:  # in the middle of a save
                while not list(folder.glob("checkpoints/.*.partial")) and process.is_alive():
                    time.sleep(0.001)
                time.sleep(dice.uniform(0, 0.02))
        finally:
            process.kill()
            process.join()
        assert process.exitcode == -signal.SIGKILL
        steps = [verify_checkpoint(path).step for path in checkpoints_in(folder)]
        assert steps[-1] >= newest
        newest = steps[-1]

    last = f"trainer.max_steps={newest + 1}"
    rows = train(folder, *settings, last, f"resume={folder}")
    assert without_timing(rows) == without_timing(train(tmp_path / "unharmed", "optim.decay_steps=8", last))
    assert os.listdir(folder / "checkpoints") == [f"step-{newest + 1:08d}"]  # noqa: PTH208
