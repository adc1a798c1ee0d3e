"""Checks of the fused router that run both in the interpreter and on a GPU."""

import copy
from dataclasses import dataclass
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from moe import RouterConfig, TopKConfig
from moe.interop import megatron
from moe.kernels import policy
from moe.kernels.router import dense_operators, operators
from moe.routing.router import Router
from tests.routing.ties import check_recomputation
from tests.support import assert_close

SCORES_IN_FP64 = {
    "softmax": lambda x: x.softmax(-1),
    "topk_softmax": lambda x: x.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda x: F.softplus(x, threshold=40).sqrt(),
}
NEAR_TIE = 2e-6  # of a token's largest rank: some units in fp32's last place


@dataclass
class Case:
    router: Router
    logits: Tensor  # [B * S, E]
    mask: Tensor  # [B, S]
    upstream: dict  # the gradients of some of the results


def make_case(device, sequences, experts, topk, bias=0.05, **config):
    """A tenth of the tokens are padding, and the experts' loads are uneven."""
    batch, length = sequences
    router = Router(experts, experts, RouterConfig(**config), TopKConfig(**topk)).to(device)
    router.selection_bias.copy_(bias * (torch.randn(experts) - 2))
    assert router.kernels.router(router.selection_bias, router.config, router.topk)
    shapes = {"weights": (batch * length, topk["k"]), "score_sums": (batch, experts), "z_sums": (batch,)}
    upstream = {name: torch.randn(shape).to(device) for name, shape in shapes.items()}
    upstream["z_sums"] *= 0.05  # or it would drown the others
    logits = torch.randn(batch * length, experts) + 0.5 * torch.randn(experts)
    return Case(router, logits.to(device), (torch.rand(sequences) > 0.1).to(device), upstream)


def _with_gradient(results, logits, upstream):
    (grad,) = torch.autograd.grad([results[name] for name in upstream], logits, list(upstream.values()))
    return {name: tensor.detach() for name, tensor in results.items()} | {"grad": grad}


def solve(case, route=None):
    logits = case.logits.detach().requires_grad_()
    _, ids, weights, stats = (route or case.router.route)(logits, case.mask)
    names = ("counts", "score_sums", "z_sums", "top_score_sums", "tokens")
    results = {"ids": ids, "weights": weights} | {name: getattr(stats, name) for name in names}
    return _with_gradient(results, logits, case.upstream)


def solve_plainly(case):
    plain = copy.copy(case.router)
    plain.kernels = policy.PLAIN
    return solve(case, plain.route)


def solve_in_fp64(case, ids):
    """From the scores themselves, not their logarithms. It takes the choices `ids`, which rounding may have turned."""
    config, experts, real = case.router.config, case.router.num_experts, case.mask.reshape(-1, 1)
    logits = case.logits.double().requires_grad_()
    scores = SCORES_IN_FP64[config.score](logits)
    weights = scores.gather(1, ids * real)
    if config.weights_sum_to_one:
        weights = weights / weights.sum(1, keepdim=True)
    scores = scores / scores.sum(1, keepdim=True)
    chosen = real.new_zeros(len(ids), experts).scatter(1, ids * real, True)

    def total(values):
        return (values * real).unflatten(0, case.mask.shape).sum(1)

    results = {
        "weights": config.scale * weights * real,
        "counts": total(chosen),
        "score_sums": total(scores),
        "z_sums": total(logits.logsumexp(1, keepdim=True).square())[:, 0],
        "top_score_sums": total(scores.amax(1, keepdim=True))[:, 0],
        "tokens": case.mask.sum(1),
    }
    return _with_gradient(results, logits, {name: grad.double() for name, grad in case.upstream.items()})


def assert_same_choices(case, ids):
    """As the plain router's, but for at most one token in a thousand, each of which must be a near-tie in fp64."""
    router, topk, expected = case.router, case.router.topk, solve_plainly(case)["ids"]
    assert ids.dtype == expected.dtype and torch.equal(ids == router.num_experts, expected == router.num_experts)
    differs = (ids != expected).any(1)
    assert differs.sum().item() <= len(ids) // 1000
    ids, expected, logits = ids[differs], expected[differs], case.logits[differs].double()
    if not len(ids):
        return
    scores = logits if router.config.score == "topk_softmax" else SCORES_IN_FP64[router.config.score](logits)
    ranks = scores + router.selection_bias
    margin = NEAR_TIE * (scores.abs() + router.selection_bias.abs()).amax(1)
    tied = (ranks.gather(1, ids) - ranks.gather(1, expected)).abs().amax(1) <= margin
    if topk.limits_groups:
        sums = ranks.unflatten(1, (topk.groups, -1)).topk(topk.group_score_top).values.sum(-1)
        last_kept, first_left = sums.topk(topk.keep_groups + 1).values[:, -2:].unbind(1)
        tied |= last_kept - first_left <= topk.group_score_top * margin
    assert tied.all() and (ids.sort().values.diff() > 0).all()


def assert_right(case, result):
    assert_same_choices(case, result["ids"])
    expected = solve_in_fp64(case, result["ids"])
    assert all(torch.equal(result[name], expected[name]) for name in ("counts", "tokens"))
    assert_close({name: result[name] for name in expected}, expected)


def assert_identical(result, expected):
    assert [name for name in expected if not torch.equal(result[name], expected[name])] == []


def check_each_gradient(case):
    """Alone, so that none hides in another's norm."""
    for name, grad in case.upstream.items():
        alone = Case(case.router, case.logits, case.mask, {name: grad})
        assert_right(alone, solve(alone))


def check_exact_ties(case):
    """Without a bias, equal logits have equal ranks in either router, and other ranks are far apart."""
    case.router.selection_bias.zero_()
    case.logits = case.logits.round().clamp(-2, 2)  # with both zeros
    assert torch.equal(solve(case)["ids"], solve_plainly(case)["ids"])


def check_extreme_logits(case):
    """Six tokens or more. A saturated score ties, so its weights are checked by their sum."""
    centres = case.logits.new_tensor([-1e4, -200, -20, 20, 200, 1e4]).repeat(len(case.logits))
    case.logits = case.logits + centres[: len(case.logits), None]
    case.logits[::5] *= torch.rand_like(case.logits[::5])
    result = solve(case)
    assert all(tensor.isfinite().all() for tensor in result.values())
    assert_close(result["score_sums"].sum(1), case.mask.sum(1))
    assert_close(result["weights"].sum(1), case.router.config.scale * case.mask.flatten())


def check_nan(case):
    """Eight tokens or more."""
    real, experts, clean = case.mask.view(-1), case.router.num_experts, case.logits
    real[:7], real[7] = True, False
    expected = solve(case)
    case.logits = clean.masked_fill(~real[:, None], torch.nan)
    assert_identical(solve(case), expected)

    case.logits = logits = clean.clone()
    logits[0], logits[1], logits[2], logits[3] = torch.nan, -torch.nan, torch.inf, -torch.inf
    logits[4, ::2], logits[5, 1] = torch.nan, torch.inf
    logits[6].view(torch.int32).fill_(-1)  # the NaN whose key is lowest
    result = solve(case)
    ids = result["ids"][real].sort().values
    assert ids.min() >= 0 and ids.max() < experts and (ids.diff() > 0).all()
    assert result["counts"].sum() == ids.numel() and result["weights"][0].isnan().all()
    assert all(torch.equal(result[name][7:], expected[name][7:]) for name in ("ids", "weights", "grad"))


def check_thresholds(case):
    """Quantile balancing's histogram is the plain one, count for count, with padding of NaN and strided inputs."""
    router, mask = case.router, case.mask.flatten()
    logits = case.logits.masked_fill(~mask[:, None], torch.nan).T.contiguous().T
    plain = copy.copy(router)
    plain.kernels = policy.PLAIN
    expected = plain.bias_statistic(logits, mask, "quantile")
    with mock.patch.object(Tensor, "scatter_add_", side_effect=AssertionError("not fused")):
        assert torch.equal(router.bias_statistic(logits, mask, "quantile"), expected)
        broken = router.bias_statistic(logits, torch.ones_like(mask), "quantile")
    assert (expected.sum(1) == mask.sum()).all() and (broken.sum(1) == len(mask)).all()


def check_megatron(device, tokens, experts, *settings):
    """Against the plain functions. The logits are an even grid and there is no bias to speak of, so nothing ties."""
    logits = (torch.rand(tokens, experts).argsort(1) * (6 / experts) - 3).to(device)
    bias, upstream = torch.zeros(experts, device=device), torch.randn(2, tokens, experts).to(device)
    bias[1] = -9

    def run():
        leaf = logits.clone().requires_grad_()
        probs, routing_map = megatron.fused_topk_with_score_function(leaf, *settings, bias)
        aux_map, scores = megatron.fused_compute_score_for_moe_aux_loss(leaf, settings[0], settings[-1])
        grads = [torch.autograd.grad(each, leaf, grad)[0] for each, grad in zip((probs, scores), upstream, strict=True)]
        return routing_map, aux_map, dict(enumerate([probs, scores, *grads]))

    with mock.patch.object(megatron, "choose", side_effect=AssertionError("not fused")):
        routing_map, aux_map, values = run()
    with mock.patch.object(megatron, "FUSED", policy.PLAIN):
        expected_map, expected_aux_map, expected = run()
    assert routing_map.dtype == torch.bool and torch.equal(routing_map, expected_map)
    assert torch.equal(aux_map, expected_aux_map)
    assert_close(values, expected)


def check_operators(case):
    router, logits = case.router, case.logits
    rule, leaf = policy.kernel_rule(router.config, router.topk), logits.detach().requires_grad_()
    torch.library.opcheck(operators.forward, (leaf, router.selection_bias, case.mask, *rule))
    arguments = (*case.upstream.values(), logits, solve(case)["ids"], case.mask.shape[1], *rule[:3])
    torch.library.opcheck(operators.backward, arguments)


def check_dense_operators(case):
    router, logits = case.router, case.logits
    rule, leaf = policy.kernel_rule(router.config, router.topk), logits.detach().requires_grad_()
    torch.library.opcheck(dense_operators.forward, (leaf, router.selection_bias, *rule))
    routing_map = dense_operators.forward(logits, router.selection_bias, *rule)[2]
    grads = torch.randn_like(logits), torch.randn_like(logits)
    torch.library.opcheck(dense_operators.backward, (*grads, logits, routing_map, *rule[:3]))


def check_compilation(cases, backend):
    """The gate and the router, recomputed, as one graph. The second case makes the sizes dynamic."""
    router = cases[0].router

    def route(hidden, mask):
        return router(hidden.bfloat16().unflatten(0, mask.shape), mask)

    def recomputed(hidden, mask):
        return checkpoint(route, hidden, mask, use_reentrant=False, preserve_rng_state=False)

    torch.compiler.reset()
    compiled = torch.compile(recomputed, fullgraph=True, backend=backend)
    for index, case in enumerate(cases):
        with torch.compiler.set_stance("fail_on_recompile" if index > 1 else "default"):
            assert_identical(solve(case, compiled), solve(case, route))


def check_fused_recomputation(device, backend):
    """The kernel runs once in the plain run and once in the recomputed one, and plain PyTorch never chooses."""
    with (
        mock.patch.object(operators, "_launch", wraps=operators._launch) as launch,
        mock.patch("moe.routing.router.choose", side_effect=AssertionError("not fused")),
    ):
        check_recomputation(device, backend)
    assert launch.call_count == 2
