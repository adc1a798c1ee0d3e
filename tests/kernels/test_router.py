"""The fused router's logic, in Triton's interpreter."""

import functools
from unittest import mock

import pytest
import torch

from moe import MoEConfig, MoELayer, TopKConfig
from moe.kernels import policy
from moe.kernels.router.operators import fused_routing
from moe.kernels.router.rule import Rule
from moe.registry import SCORES, Score
from tests.kernels import router_checks as checks
from tests.kernels.interpreter import fusing_on_cpu
from tests.routing.tokens import plain_router, route
from tests.support import assert_close

PLAIN = {"k": 2}
GROUPED = {"k": 3, "groups": 3, "keep_groups": 2}
make_case = functools.partial(checks.make_case, "cpu")


def _run(check, *arguments, **config):
    check(make_case(*arguments, **config))


@pytest.fixture
def run(interpreted):
    """`run(check, ...)` calls it on `make_case(...)`."""
    return lambda *arguments, **config: interpreted(fusing_on_cpu, functools.partial(_run, *arguments, **config))


def _check(case):
    checks.assert_right(case, checks.solve(case))


@pytest.mark.parametrize("score", SCORES.built_in)
@pytest.mark.parametrize("renormalize", [False, True])
def test_scores(run, score, renormalize):
    run(_check, (2, 2), 7, PLAIN, score=score, renormalize=renormalize, scale=2.5)


def test_each_gradient(run):
    run(checks.check_each_gradient, (2, 2), 7, PLAIN, score="sigmoid")


@pytest.mark.parametrize(
    ("experts", "topk"),
    [
        (160, {"k": 8}),
        (160, {"k": 6, "groups": 8, "keep_groups": 3, "group_score_top": 1}),
        (45, {"k": 4, "groups": 5, "keep_groups": 2, "group_score_top": 9}),
        (6, {"k": 2, "groups": 6, "keep_groups": 3, "group_score_top": 1}),
        (6, {"k": 2, "groups": 6, "keep_groups": 6}),
        (33, {"k": 33}),
    ],
    ids=str,
)
def test_selections_with_negative_ranks(run, experts, topk):
    run(_check, (1, 3), experts, topk, score="sigmoid", bias=1.0)


@pytest.mark.parametrize("sequences", [(0, 3), (2, 0), (1, 1)], ids=str)
def test_few_tokens(run, sequences):
    run(_check, sequences, 4, PLAIN)


def _check_chunks(case):
    from moe.kernels.router import slots

    case.logits, case.mask = case.logits.T.contiguous().T, case.mask.T.contiguous().T
    case.upstream["score_sums"] = case.upstream["score_sums"][:1].expand(2, -1)
    with mock.patch.multiple(slots, _CHUNK=2, _SUM_ROWS=2):
        _check(case)


def test_strided_sequences_of_several_chunks(run):
    run(_check_chunks, (2, 5), 9, PLAIN)


def test_exact_ties(run):
    run(checks.check_exact_ties, (1, 8), 9, GROUPED, score="topk_softmax")


@pytest.mark.parametrize("score", list(SCORES.built_in)[1:])
def test_extreme_logits(run, score):
    run(checks.check_extreme_logits, (1, 6), 6, PLAIN, score=score)


def _check_tails(case):
    case.logits += torch.tensor([-60, -20, -15, -8])[:, None]
    del case.upstream["z_sums"]
    _check(case)


def test_softplus_keeps_its_digits_far_below_zero(run):
    run(_check_tails, (1, 4), 6, PLAIN, score="sqrtsoftplus", bias=0.0)


def test_nan_never_gives_an_id_out_of_range(run):
    run(checks.check_nan, (1, 8), 9, GROUPED, score="topk_softmax")


@pytest.mark.parametrize(
    ("sequences", "experts", "k", "score"),
    [((2, 8), 160, 8, "sigmoid"), ((2, 8), 7, 6, "topk_softmax"), ((0, 3), 4, 2, "softmax")],
    ids=str,
)
def test_the_histogram_of_thresholds(run, sequences, experts, k, score):
    run(checks.check_thresholds, sequences, experts, {"k": k}, score=score)


@pytest.mark.parametrize(
    "settings", [(4, False, 3, 2, 2.5, "sigmoid"), (2, True, None, None, None, "softmax")], ids=str
)
def test_megatron(interpreted, settings):
    interpreted(fusing_on_cpu, functools.partial(checks.check_megatron, "cpu", 3, 9, *settings))


@pytest.mark.parametrize("check", [checks.check_operators, checks.check_dense_operators])
def test_opcheck(run, check):
    run(check, (1, 2), 4, PLAIN, score="topk_softmax")


def _check_compilation():
    checks.check_compilation([make_case((1, length), 6, PLAIN, scale=2.5) for length in (3, 4, 5)], "aot_eager")


def test_compiles_with_the_gate_as_one_graph(interpreted):
    interpreted(fusing_on_cpu, _check_compilation)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_recomputation_keeps_the_fused_routers_choices(interpreted, backend):
    interpreted(fusing_on_cpu, functools.partial(checks.check_fused_recomputation, "cpu", backend))


@pytest.fixture
def no_kernels(monkeypatch):
    """The CPU passes for a GPU on which any kernel fails."""
    monkeypatch.setattr(policy, "runs_triton", lambda device: True)
    for name in ("router.fused_routing", "gate.fused_gate"):
        monkeypatch.setattr(f"moe.routing.{name}", mock.Mock(side_effect=NotImplementedError(name)))


def test_only_the_reference_backend_keeps_pytorch(no_kernels):
    def call(backend, dtype):
        layer = MoELayer(16, 8, moe=MoEConfig(num_experts=4), topk=TopKConfig(k=2), backend=backend)
        layer.to(dtype)(torch.randn(3, 16, dtype=dtype))

    for dtype, first_kernel in ((torch.bfloat16, "fused_gate"), (torch.float32, "fused_routing")):
        call("reference", dtype)
        with pytest.raises(NotImplementedError, match=first_kernel):
            call("auto", dtype)


def test_a_score_function_without_a_kernel_runs_in_pytorch(no_kernels, monkeypatch):
    monkeypatch.setitem(SCORES._parts, "square", Score(torch.square))
    assert_close(route(plain_router(score="square"), [[1.0, -3.0]]).weights, [[9.0]])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"logits": torch.zeros(2, 4).half()}, "fp32 logits"),
        ({"bias": torch.zeros(3)}, "bias has shape"),
        ({"mask": torch.ones(1, 3).bool()}, "mask"),
        ({"rule": Rule("sigmoid", True, 1.0, 5, 1, 1, 1)}, "k=5"),
        ({"rule": Rule("square", True, 1.0, 2, 1, 1, 1)}, "square"),
    ],
)
def test_refusals(change, words):
    tensors = {"logits": torch.zeros(2, 4), "bias": torch.zeros(4), "mask": torch.ones(1, 2).bool()}
    with pytest.raises(ValueError, match=words):
        fused_routing(**tensors | {"rule": Rule("sigmoid", True, 1.0, 2, 1, 1, 1)} | change)
