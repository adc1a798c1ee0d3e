"""Each key's effect: its arithmetic against regression and simulation, and which settings it pairs."""

import itertools

import numpy as np
import pytest

from moe.report.effects import effects
from moe.report.noise import pooled_difference
from moe.report.table import effect_notes, effects_table
from tests.report.sweeps import as_dicts, compared, write_failure, write_run

T = {1: 12.7062047, 2: 4.3026527, 3: 3.1824463}  # Student's t at 97.5%
# The seeds of each pair of settings.
DESIGNS = {
    "complete": [range(3)] * 4,
    "one run failed": [range(3), range(3), range(3), range(2)],
    "unequal": [range(10), range(4)],
    "disjoint": [range(3), range(3, 6)],
    "overlapping": [(0, 1), (1, 2), (0, 2)],
}


def rows_of(folder, *baseline):
    comparison = compared(folder, *baseline)
    found = effects(comparison.settings, comparison.baseline)
    rows = as_dicts(effects_table(comparison, found, intervals=True))
    return {f"{row['key']}={row['value']}": row for row in rows}, " ".join(effect_notes(comparison, found))


def write_setting(folder, *overrides, losses=(2.0, 2.1, 2.3), **more):
    for seed, loss in enumerate(losses):
        if loss is not None:
            write_run(folder / " ".join(overrides) / str(seed), *overrides, f"seed={seed}", loss=loss, **more)


@pytest.mark.parametrize("design", DESIGNS.values(), ids=DESIGNS)
def test_the_interval_is_that_of_a_regression_with_errors_clustered_by_seed(design):
    """Bell and McCaffrey's sandwich (CR2), in matrices, for the mean of one coefficient a pair."""
    pair, seed = np.array([(number, each) for number, seeds in enumerate(design) for each in seeds]).T
    x, y = np.eye(len(design))[pair], np.random.default_rng(0).normal(size=len(pair))
    solver, contrast = np.linalg.pinv(x), np.full(len(design), 1 / len(design))
    remainder, variance = np.eye(len(y)) - x @ solver, 0.0
    for cluster in (seed == each for each in set(seed)):
        values, vectors = np.linalg.eigh(remainder[cluster][:, cluster])
        adjusted = vectors @ np.diag(values**-0.5) @ vectors.T @ (remainder @ y)[cluster]
        variance += (contrast @ solver[:, cluster] @ adjusted) ** 2

    gap = pooled_difference([dict(zip(seed[pair == n], y[pair == n], strict=True)) for n in range(len(design))])
    assert gap == pytest.approx((contrast @ solver @ y, T[min(map(len, design)) - 1] * variance**0.5), rel=1e-6)


@pytest.mark.parametrize("name", DESIGNS)
@pytest.mark.parametrize("luck", [0, 3])
def test_the_interval_holds_the_true_effect_95_times_in_100(name, luck):
    """The effect varies between pairs, the last is the noisiest, and a seed's `luck` is shared by all."""
    design, random, trials = DESIGNS[name], np.random.default_rng(1), 2000
    truth, scale = np.arange(len(design)), np.array([0.1] * (len(design) - 1) + [1])
    noise = luck * random.normal(size=(trials, 1, 10)) + random.normal(size=(trials, len(design), 10))
    held = 0
    for gaps in (truth[:, None] + scale[:, None] * noise).tolist():
        low, high = pooled_difference([{s: gaps[n][s] for s in seeds} for n, seeds in enumerate(design)]).interval
        held += low <= truth.mean() <= high
    assert 0.935 < held / trials < (0.965 if name == "complete" else 1)  # three standard errors


def test_a_complete_grid(tmp_path):
    for (k, by_k), (lr, by_lr) in itertools.product({1: 0, 2: -0.2, 4: -0.3}.items(), {0.1: 0, 0.2: 1}.items()):
        losses = [2 + by_k + by_lr + seed * (1 + 0.1 * (k == 2) * by_lr) for seed in range(3)]
        write_setting(tmp_path, f"topk.k={k}", f"optim.lr={lr}", losses=losses, violation=k)
    rows, _ = rows_of(tmp_path)
    assert list(rows) == ["topk.k=2", "topk.k=4", "optim.lr=0.2"]
    # Each seed's mean gap is -0.2, -0.15 and -0.1.
    assert list(rows["topk.k=2"].values())[2:] == [
        *("1", "2", "3"),
        *("-0.1500 beyond noise", "-0.2742 to -0.0258", "+1.00 beyond noise", "+1.00 to +1.00"),
    ]
    rows, _ = rows_of(tmp_path, "topk.k=4 optim.lr=0.2")
    assert (rows["topk.k=1"]["against"], rows["topk.k=1"]["val loss"]) == ("4", "+0.3000 beyond noise")


def test_a_missing_setting_or_seed_does_not_leak_into_another_keys_effect(tmp_path):
    """The means of all runs with each k would differ by -1.05."""
    write_setting(tmp_path, "topk.k=1", "optim.lr=0.1", losses=[2, 3, 4])
    write_setting(tmp_path, "topk.k=2", "optim.lr=0.1", losses=[2.1, 3.1, None])
    write_setting(tmp_path, "topk.k=1", "optim.lr=0.2", losses=[3, 4, 5])
    write_setting(tmp_path, "topk.k=2", "optim.lr=2e-1", losses=[3.3, 4.3, 5.3])
    write_setting(tmp_path, "topk.k=1", "optim.lr=0.3", losses=[6, 7, 8])
    write_failure(write_run(tmp_path / "z", "topk.k=2", "optim.lr=0.3", loss=99), "Training diverged.")
    rows, said = rows_of(tmp_path)
    assert [rows["topk.k=2"][name] for name in ("pairs", "seeds", "val loss")] == [
        "2 (2 unpaired)",
        "2 to 3",
        "+0.2000 beyond noise",
    ]
    assert "holds only for the pairs that it has" in said


def test_what_the_runs_cannot_tell(tmp_path):
    write_setting(tmp_path / "together", "topk.k=1", "model.expert_width=64")
    write_setting(tmp_path / "together", "topk.k=2", "model.expert_width=32")
    assert [row["val loss"] for row in rows_of(tmp_path / "together")[0].values()] == ["cannot tell"] * 2

    write_setting(tmp_path / "seeds", "topk.k=1", "optim.lr=0.1", losses=[2, 3])
    write_setting(tmp_path / "seeds", "topk.k=1", "optim.lr=0.2", losses=[None, 4])
    write_setting(tmp_path / "seeds", "topk.k=2", "optim.lr=0.1", losses=[None, None, 5])
    rows, said = rows_of(tmp_path / "seeds")
    assert [row["val loss"] for row in rows.values()] == ["cannot tell", "+1.0000 noise unknown"]
    assert "until each of its pairs has two seeds" in said


def test_effects_that_cancel_are_pointed_out(tmp_path):
    for k, lr in itertools.product((1, 2), (1, 2)):
        write_setting(tmp_path, f"topk.k={k}", f"optim.lr={lr}", losses=[2 + (k == lr)] * 2)
    rows, said = rows_of(tmp_path)
    assert rows["topk.k=2"]["val loss"] == "+0.0000 within noise"
    assert "topk.k=2 raises the val loss in some pairs and lowers it in others" in said


def test_a_group_brings_its_own_keys_unless_they_were_typed(tmp_path):
    for loss, (name, coeff) in enumerate({"a_none": 0, "aux": 0.01, "global": 0.001}.items()):
        config = {"balance.aux_coeff": coeff, "balance.scope": name}
        write_setting(tmp_path, f"balance={name}", losses=[loss] * 2, config=config)
    write_setting(
        tmp_path, "balance=global", "balance.aux_coeff=0.01", losses=[7] * 2, config={"balance.scope": "global"}
    )
    rows, _ = rows_of(tmp_path)
    assert [rows[f"balance={name}"]["val loss"][:7] for name in ("aux", "global")] == ["+1.0000", "+2.0000"]
    assert rows["balance.aux_coeff=0.001"]["val loss"] == "-5.0000 beyond noise"
    assert rows_of(tmp_path, "balance=aux")[0]["balance=global"]["val loss"] == "+6.0000 beyond noise"


def test_a_dense_model_is_paired_with_every_way_to_balance_and_dilutes_none(tmp_path):
    for name, loss in {"aux": 2, "none": 3}.items():
        config = {"balance.scope": name}
        write_setting(tmp_path / "grid", f"balance={name}", "model.dense=false", losses=[loss] * 2, config=config)
        write_setting(tmp_path / "grid", f"balance={name}", "model.dense=true", losses=[4] * 2, config=config)
        write_setting(tmp_path / "beside", f"balance={name}", "model.dense=false", losses=[loss] * 2, config=config)
    write_setting(tmp_path / "beside", "model.dense=true", losses=[4] * 2)
    for folder in ("grid", "beside"):
        rows, _ = rows_of(tmp_path / folder)
        assert {name: (row["pairs"], row["val loss"], row["val violation"]) for name, row in rows.items()} == {
            "balance=none": ("1", "+1.0000 beyond noise", "+0.00 within noise"),
            "model.dense=true": ("2", "+1.5000 beyond noise", "-"),
        }


def test_one_key_needs_no_second_table(tmp_path):
    write_setting(tmp_path, "topk.k=1")
    write_setting(tmp_path, "topk.k=2")
    assert effects(compared(tmp_path).settings) == []
