import json
import math

import pytest
import torch

from moe import load_model
from moe.commands.hydra_app import compose
from moe.data.corpus import load_corpus
from moe.data.stream import TokenStream
from moe.model.decoder import Decoder
from moe.training.callbacks import collapse
from moe.training.metrics import routing_metrics
from moe.training.step.objective import StepTotals
from tests.routing.tokens import A, B, plain_router
from tests.support import SMALL, assert_close, train
from tests.training.by_hand import batch_of, run_step


def metrics_of(counts, biases=None):
    counts = torch.tensor(counts)
    zeros = torch.zeros(len(counts))
    totals = StepTotals({"aux_loss": zeros}, zeros, counts, None, None)
    return routing_metrics(totals, torch.tensor(biases or counts.tolist()).float(), range(1, len(counts) + 1))


def test_the_measures_by_hand():
    metrics = metrics_of([[6, 2, 0, 0], [2, 2, 2, 2]], [[0.5, -0.25, 0, 0], [0.0, 0, 0, 0]])
    entropy = (0.75 * math.log(4 / 3) + 0.25 * math.log(4)) / math.log(4)
    assert round(entropy, 4) == 0.4056
    expected = {"max_violation": (2, 0), "dead_share": (0.5, 0), "load_entropy": (entropy, 1), "bias_range": (0.75, 0)}
    for name, (first, second) in expected.items():
        found = [metrics[f"{name}/layer_1"], metrics[f"{name}/layer_2"], metrics[f"moe/{name}"]]
        assert_close(found, [first, second, (first + second) / 2])


@pytest.mark.parametrize("counts", [[5], [0, 0], [1] * 256])
def test_any_number_of_experts_gives_the_same_finite_keys(counts):
    metrics = metrics_of([counts])
    assert metrics.keys() == metrics_of([[6, 2, 0, 0]]).keys() and all(map(math.isfinite, metrics.values()))


def test_confidence_is_the_mean_top_score_of_real_tokens():
    batch = batch_of([A, B, [0.0, 0.0], [9.0, 0.0]], mask=torch.tensor([[True, True, True, False]]))
    totals = run_step([plain_router()], [batch], lambda _: None)
    assert_close(totals.top_score, [(0.75 + 0.75 + 0.5) / 3])


def test_the_stored_load_is_that_of_the_validation_text(tmp_path):
    row = train(tmp_path)[-1]
    model, config = load_model(tmp_path), compose(SMALL)
    counts = torch.zeros(2, 16)
    for batch in TokenStream(load_corpus(config.data), config).validation():
        for layer, ids in enumerate(Decoder.forward(model, batch.inputs).stats.expert_ids):
            counts[layer] += ids[batch.mask].flatten().bincount(minlength=16)
    stored = json.loads((tmp_path / "expert_load.json").read_text())
    assert stored == {"format_version": 1, "step": 4, "layers": [1, 2], "counts": counts.tolist(), "sources": {}}
    assert_close(row["val/max_violation"], (counts.amax(1) / counts.mean(1) - 1).mean())


COLLAPSED, EVEN = [50, 49, 1] + [0] * 13, [6] * 16


@pytest.mark.parametrize(
    ("overrides", "loads", "warning"),
    [
        ("balance=none", [COLLAPSED] * 30, "since step 10, layer 2 in effect uses 2 of its 16 experts. Balance it"),
        ("balance=bias", [EVEN] + [COLLAPSED] * 16, "Raise balance.bias_rate (now 0.001), or lower optim.lr."),
        ("balance=none", ([COLLAPSED] * 15 + [EVEN]) * 3, None),  # it recovers each time
        ("balance=none", [[9, 6, 3, 2] + [0] * 12] * 16, "in effect uses 3 of"),  # as unbalanced training ends up
        ("topk.k=16", [EVEN] * 30, None),
        ("data.global_batch=1 data.seq_len=1", [[1, 1] + [0] * 14] * 30, None),
    ],
)
def test_a_lasting_collapse_gets_one_warning(monkeypatch, overrides, loads, warning):
    said = []
    monkeypatch.setattr(collapse.log, "warning", said.append)
    watch = collapse.CollapseWatch(compose(["moe.num_experts=16", "topk.k=2", *overrides.split()]))
    for row, load in enumerate(loads, 1):
        watch.observe(10 * row, metrics_of([EVEN, load]))
    assert [warning in each for each in said] == ([True] if warning else [])


def test_a_run_that_collapses_says_so(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(collapse, "_PATIENCE", 2)
    monkeypatch.setattr("moe.routing.gate.Gate.forward", lambda gate, hidden: 0 * hidden @ gate.weight.T)
    rows = train(tmp_path, "balance=none")
    assert rows[-1]["moe/dead_share"] == 0.5 and capsys.readouterr().out.count("Warning: Routing has collapsed") == 1
