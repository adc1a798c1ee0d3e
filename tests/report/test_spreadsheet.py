"""The table as CSV."""

import pytest

from moe.commands.main import main
from moe.report.spreadsheet import write_csv
from tests.report.sweeps import compared, read_csv, write_run


@pytest.mark.parametrize("name", ["report.html", "0/metrics.jsonl"])
def test_it_replaces_neither_the_page_nor_a_runs_metrics(tmp_path, name):
    write_run(tmp_path / "0")
    with pytest.raises(SystemExit, match=r"End its name with \.csv"):
        main(["report", str(tmp_path), "--csv", str(tmp_path / name)])


def test_numbers_are_numbers_in_full(tmp_path):
    for seed in range(3):
        write_run(tmp_path / f"a{seed}", "own.shift=-1e-3", f"seed={seed}", loss=2 + seed / 3, violation=1 + seed)
        write_run(
            tmp_path / f"b{seed}", "own.shift=2", f"seed={seed}", loss=3 + seed, violation=2, logged=seed // 2 or None
        )
    write_run(tmp_path / "c", "own.shift=3", logged=2)
    main(["report", str(tmp_path), "--baseline", "own.shift=2", "--csv", str(tmp_path / "table.csv")])
    best, baseline, unfinished = read_csv(tmp_path / "table.csv")
    assert best == pytest.approx(
        {"setting": 1, "own.shift": -0.001, "seeds": 3, "left_out": 0, "val_loss": 7 / 3, "val_loss_sd": 1 / 3}
        | {"val_violation": 2, "val_violation_sd": 1, "step_violation": 3, "step_violation_sd": 0}
        | {"tokens_per_s": 1000, "tokens_per_s_sd": 0, "folders": "a0 | a1 | a2"}
        | {"loss_against": 2, "loss_gap": -4 / 3, "loss_verdict": "within noise"}
        | {"loss_gap_low": -4 / 3 - 12.7062047 / 3, "loss_gap_high": -4 / 3 + 12.7062047 / 3}
        | {"violation_against": 2, "violation_gap": -0.5, "violation_verdict": "within noise"}
        | {"violation_gap_low": -0.5 - 12.7062047 / 2, "violation_gap_high": -0.5 + 12.7062047 / 2}
    )
    assert [baseline[name] for name in ("seeds", "left_out", "loss_against", "loss_gap")] == [2, 1, 2, ""]
    assert unfinished["val_loss"] == unfinished["loss_verdict"] == ""


@pytest.mark.parametrize(
    ("text", "cell"),
    [
        *((each, f"'{each}") for each in ("=1+1", "+A1", "-2", "@SUM(A1)", " =1", "007", "1e5", "12-30", "(5)", "'a")),
        *((each, f"'{each}") for each in ("TRUE", "Mar-1", "sept2", "\N{FULLWIDTH EQUALS SIGN}1")),
        *((each, each) for each in ("aux", "marble", 'a,"b"', "données", "lr=0.1")),
        ("\t=1", "'\\t=1"),
        ("a\r\n=1", "a\\r\\n=1"),
        ("a;=1", "a;'=1"),
    ],
)
def test_the_users_text_stays_text(tmp_path, text, cell):
    write_run(tmp_path / "runs" / text, "data.path=x", config={"data.path": "x"})
    write_run(tmp_path / "runs" / "zz", f"data.path={text}", config={"data.path": text}, loss=3)
    write_csv(compared(tmp_path / "runs"), tmp_path / "table.csv")
    named, typed = read_csv(tmp_path / "table.csv")
    assert named["folders"] == typed["data.path"] == cell


def test_a_key_is_text_too(tmp_path):
    write_run(tmp_path / "0", "@a.b=/data/a.txt")
    write_run(tmp_path / "1", "@a.b=true")
    write_csv(compared(tmp_path), tmp_path / "table.csv")
    assert [row["'@a.b"] for row in read_csv(tmp_path / "table.csv")] == ["/data/a.txt", "true"]


def test_a_link_in_the_sweep_is_replaced_and_a_bad_path_is_named(tmp_path):
    write_run(tmp_path / "sweep" / "0", counts=None)
    (tmp_path / "mine").write_text("kept")
    (tmp_path / "sweep" / "table.csv").symlink_to(tmp_path / "mine")
    main(["report", str(tmp_path / "sweep"), "--csv", str(tmp_path / "sweep" / "table.csv")])
    assert (tmp_path / "mine").read_text() == "kept"
    with pytest.raises(SystemExit, match=r"Cannot write .*absent.*--csv"):
        main(["report", str(tmp_path / "sweep"), "--csv", str(tmp_path / "absent" / "table.csv")])
