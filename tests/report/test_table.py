"""Reading, pooling and the numbers, on folders with chosen numbers."""

import math

import pytest

from moe.errors import UserError
from moe.report.noise import paired_difference
from moe.report.runs import read_runs
from moe.report.settings import pool
from moe.report.table import left_out_table, notes, settings_table
from tests.report.sweeps import as_dicts, compared, write_failure, write_run


def rows_of(folder, *baseline):
    return as_dicts(settings_table(compared(folder, *baseline), intervals=True))


def labels_of(folder):
    return [each.label for each in pool(read_runs(folder))]


def test_means_spreads_and_verdicts(tmp_path):
    losses = {"none": [2.2, 2.3, 2.4], "aux": [2.0, 2.1, 2.2], "bias": [2.1, 2.0, 2.5]}
    for name, values in losses.items():
        for seed, loss in enumerate(values):
            config = {"balance.aux_coeff": name, "balance.scope": name}
            write_run(tmp_path / name / str(seed), f"balance={name}", f"seed={seed}", loss=loss, config=config)
    aux, bias, none = rows_of(tmp_path)
    assert aux == {
        "#": "1",
        "balance": "aux",
        "seeds": "3",
        "val loss": "2.1000 ± 0.1000",
        "above the lowest": "lowest",
        "95% interval": "-",
        "val violation": "0.50 ± 0.00",
        "violation vs #1": "reference",
        "its 95% interval": "-",
        "step violation": "3.00 ± 0.00",
        "tokens/s": "1,000 ± 0",
    }
    # The gaps are 0.1, -0.1 and 0.3, so the interval is 0.1 ± 4.30265 * 0.2 / sqrt(3).
    assert (bias["above the lowest"], bias["95% interval"]) == ("+0.1000 within noise", "-0.3968 to +0.5968")
    assert none["above the lowest"] == "+0.2000 beyond noise"


@pytest.mark.parametrize(("seeds", "t"), [(2, 12.706), (4, 3.182), (6, 2.571), (10, 2.262), (30, 2.045)])
def test_the_interval_follows_the_published_t_table(seeds, t):
    gap = paired_difference({seed: (-1.0) ** seed for seed in range(seeds)}, dict.fromkeys(range(seeds), 0.0))
    assert gap.margin * math.sqrt(seeds - 1) == pytest.approx(t, abs=0.0005)


@pytest.fixture
def grid(tmp_path):
    """Two ways to balance at two learning rates, and a dense model. The lowest loss is that of #4."""
    for number, (balance, lr) in enumerate([("none", "1e-2"), ("none", "0.02"), ("aux", "1e-2"), ("aux", "0.02")]):
        for seed in range(3):
            typed = f"balance={balance}", f"optim.lr={lr}", f"seed={seed}"
            loss, violation = (
                2.4 - 0.1 * number + 0.01 * seed * number,
                (4 + seed if number < 2 else 0.3 + seed * number / 10),
            )
            config = {"balance.scope": balance, "model.dense": False}
            write_run(tmp_path / "a" / str(3 * number + seed), *typed, loss=loss, violation=violation, config=config)
    for seed in range(3):
        write_run(tmp_path / "dense" / str(seed), "model.dense=true", "optim.lr=0.02", f"seed={seed}", loss=2.5)
    return tmp_path


def test_a_chosen_baseline_gives_both_gaps(grid):
    rows = {row["#"]: row for row in rows_of(grid, "1")}
    assert list(rows) == ["4", "3", "2", "1", "5"]
    assert rows["1"]["loss vs #1"] == rows["1"]["violation vs #1"] == "baseline"
    # The gaps are -0.3, -0.27 and -0.24 in loss, and -3.7, -4.4 and -5.1 in violation.
    assert (rows["4"]["loss vs #1"], rows["4"]["95% interval"]) == ("-0.2700 beyond noise", "-0.3445 to -0.1955")
    assert (rows["4"]["violation vs #1"], rows["4"]["its 95% interval"]) == ("-4.40 beyond noise", "-6.14 to -2.66")
    assert rows["2"]["violation vs #1"] == "+0.00 within noise"


def test_a_dense_baseline_leaves_the_violation_to_the_best_moe(grid):
    rows = {row["#"]: row for row in rows_of(grid, "model.dense=true")}
    assert (rows["5"]["loss vs #5"], rows["5"]["val violation"], rows["5"]["violation vs #4"]) == ("baseline", "-", "-")
    assert (rows["1"]["loss vs #5"], rows["1"]["violation vs #4"]) == ("-0.1000 beyond noise", "+4.40 beyond noise")


@pytest.mark.parametrize(
    "words",
    [["3"], ["#3"], ["balance=aux optim.lr=1e-2"], ["optim.lr=1.0E-2", "balance.scope=aux"], ["a/7"], ["./a/7/"]],
)
def test_ways_to_name_the_baseline(grid, words):
    assert compared(grid, *words).baseline.number == 3


def test_the_baseline_may_be_a_folder_of_seeds_or_a_whole_label(grid):
    label = compared(grid).settings[4].label
    assert {compared(grid, word).baseline.number for word in (str(grid / "dense"), label, "model.dense=True")} == {5}


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("balance=aux", r"fits 2 settings.*\n  3: balance=aux .*\n  4: balance=aux [^\n]*$"),
        ("balance=typo", r"balance=typo fits no setting.*\n  1: balance=none"),
        ("9", "fits no setting"),
        ("\x1b[2J", r"\\x1b\[2J fits no setting"),
        ("topk.k=9", "has no finished run"),
    ],
)
def test_a_baseline_that_is_not_one_finished_setting_is_refused(grid, word, message):
    write_run(grid / "late", "topk.k=9", logged=2)
    with pytest.raises(UserError, match=message):
        compared(grid, word)


def test_unequal_seeds_are_compared_on_those_that_are_shared(tmp_path):
    write_run(tmp_path / "0", "topk.k=1", "seed=0", loss=2.0)
    write_run(tmp_path / "1", "topk.k=2", "seed=0", loss=2.013)
    write_run(tmp_path / "2", "topk.k=2", "seed=1", loss=1.5)
    assert [(row["topk.k"], row["above the lowest"]) for row in rows_of(tmp_path)] == [
        ("1", "lowest"),
        ("2", "+0.0130 noise unknown"),
    ]
    assert any("different seeds" in line for line in notes(compared(tmp_path)))


def test_runs_that_read_other_tokens_from_one_path_are_told_apart(tmp_path):
    for seed, tokens in enumerate([{}, {"data.tokens": "aa"}, {"data.tokens": "bb"}, {"data.tokens": "aa"}]):
        write_run(tmp_path / str(seed), "data.path=a.txt", f"seed={seed}", config=tokens)
    settings = pool(read_runs(tmp_path))
    assert [(each.label, len(each.runs)) for each in settings] == [("data.tokens=aa", 3), ("data.tokens=bb", 1)]
    assert any("a file changed" in line for line in notes(compared(tmp_path)))


def test_a_repeated_seed_says_nothing_of_the_noise(tmp_path):
    write_run(tmp_path / "0", "topk.k=1", "logger.name=csv")
    write_run(tmp_path / "1", "topk.k=1", "logger.name=none", "resume=x", "trainer.log_every=2")
    write_run(tmp_path / "2", "topk.k=2", loss=2.5)
    first, second = rows_of(tmp_path)
    assert (first["seeds"], first["val loss"], second["above the lowest"]) == ("1", "2.0000", "+0.5000 noise unknown")
    assert labels_of(tmp_path) == ["topk.k=1", "topk.k=2"]


def test_equal_words_for_different_configs_are_not_pooled(tmp_path):
    write_run(tmp_path / "2", "recipe=mine", config={"optim.lr": 0.1})
    write_run(tmp_path / "10", "recipe=mine", config={"optim.lr": 0.2})
    assert labels_of(tmp_path) == ["optim.lr=0.1", "optim.lr=0.2"]


def test_a_run_stored_without_a_key_pools_with_those_that_have_its_default(tmp_path):
    write_run(tmp_path / "0", "seed=0")
    write_run(tmp_path / "1", "seed=1", config={"trainer.grad_precision": "fp32", "trainer.cuda_graph": False})
    assert labels_of(tmp_path) == ["all runs"]


def test_spelling_and_untyped_defaults(tmp_path):
    write_run(tmp_path / "0", "optim.lr=1e-2", config={"optim.lr": 0.01, "topk.k": 2})
    write_run(tmp_path / "1", "optim.lr=0.01", "topk.k=4", config={"optim.lr": 0.01})
    assert labels_of(tmp_path) == ["topk.k=2", "topk.k=4"]


def test_a_swept_boolean_is_spelled_as_in_yaml(tmp_path):
    write_run(tmp_path / "0", config={"model.dense": False})
    write_run(tmp_path / "1", "model.dense=True", config={"model.dense": True})
    assert labels_of(tmp_path) == ["model.dense=false", "model.dense=true"]


def test_only_finished_runs_enter_a_mean(tmp_path):
    write_run(tmp_path / "0", "seed=0")
    write_failure(write_run(tmp_path / "1", "seed=1", loss=9), "Traceback (most recent call last):\n  x\nKeyError: 1")
    write_run(tmp_path / "2", "seed=2", loss=math.nan)
    with (write_run(tmp_path / "3", "seed=3", loss=9, logged=2) / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "train/lo')
    (write_run(tmp_path / "4", "seed=4", loss=9) / "summary.json").write_text('{"finished": false}')
    write_failure(tmp_path / "5", "topk.k=99 is too many.\nLower it.")
    (write_run(tmp_path / "6", "seed=6") / "run.json").write_text("[]")
    (row,) = rows_of(tmp_path)
    assert (row["seeds"], row["val loss"]) == ("1 (1 failed, 1 unreadable, 2 unfinished)", "2.0000")
    runs = read_runs(tmp_path)
    assert [[row[0], *row[3:]] for row in left_out_table(runs, pool(runs)).rows] == [
        ["1", "failed", "KeyError: 1"],
        ["2", "unreadable", "metrics.jsonl lacks the last step's validation"],
        ["3", "unfinished", "still running or stopped; logged step 2 of 4"],
        ["4", "unfinished", "still running or stopped; logged step 4 of 4"],
        ["5", "failed", "topk.k=99 is too many."],
        ["6", "unreadable", "run.json holds no JSON object"],
    ]


def test_a_mean_over_fewer_seeds_says_so(tmp_path):
    write_run(tmp_path / "0", "seed=0")
    write_run(tmp_path / "1", "seed=1", violation=math.inf)
    assert rows_of(tmp_path)[0]["val violation"] == "0.50 (of 1)"


def test_losses_on_different_text_get_a_warning(tmp_path):
    write_run(tmp_path / "0", "data.tokenizer=bytes")
    write_run(tmp_path / "1", "data.tokenizer=gpt2")
    assert "differ in data.tokenizer" in notes(compared(tmp_path))[-1]


def test_a_linked_run_is_read_once(tmp_path):
    run, sweep = write_run(tmp_path / "run"), tmp_path / "sweep"
    sweep.mkdir()
    for name, target in {"a": run, "b": run, "loop": sweep}.items():
        (sweep / name).symlink_to(target)
    assert [each.name for each in read_runs(sweep)] == ["a"]


@pytest.mark.parametrize("name", ["run.json", "summary.json", "expert_load.json"])
def test_a_newer_format_is_refused(tmp_path, name):
    (write_run(tmp_path / "0") / name).write_text('{"format_version": 2}')
    with pytest.raises(UserError, match=f"{name} has format_version 2.*Upgrade"):
        read_runs(tmp_path)
