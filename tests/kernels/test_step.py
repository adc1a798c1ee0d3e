"""The norm, the loss, the optimizer and the experts' running sums, in Triton's interpreter and on a GPU."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from moe.commands.hydra_app import compose
from moe.kernels.experts import operators
from moe.kernels.experts.buffers import NO_CASTING, Inputs
from moe.kernels.policy import FUSED, PLAIN
from moe.model.head import head_losses, score_logits
from moe.model.norm import RMSNorm
from moe.parallel.keeping import move_gradient
from moe.registry import BACKENDS
from moe.training.optim.adamw import AdamW
from moe.training.optim.muon import Muon, orthogonalize
from tests.experts.cases import apply_backend, make_problem, solve
from tests.support import assert_close


def _check_norm(device, tokens, width):
    norm, upstream = RMSNorm(width, 0.1, device=device), torch.randn(tokens, 2, width, device=device).bfloat16().mT
    norm.weight.detach().copy_(torch.randn(width).bfloat16())
    hidden = torch.randn(tokens, 2, width, device=device).bfloat16().requires_grad_()
    exact = [each.detach().double().requires_grad_() for each in (hidden, norm.weight)]
    output, expected = norm(hidden), exact[0] * (exact[0].square().mean(-1, keepdim=True) + 0.1).rsqrt() * exact[1]
    assert output.grad_fn.name() == "FusedNormBackward"
    for each in (output, expected):
        each.mT.backward(upstream.to(each.dtype))
    for pair in zip((output, hidden.grad, norm.weight.grad), (expected, *(each.grad for each in exact)), strict=True):
        assert_close(*pair, 4e-3)


@pytest.mark.parametrize(("tokens", "width"), [(0, 8), (3, 40), (130, 7168)])
def test_the_norm_equals_fp64(on_kernels, tokens, width):
    on_kernels(_check_norm, tokens, width)


def _check_gradient_passes(device):
    def total(kernels):
        torch.manual_seed(0)
        hidden, weight = (torch.randn(*shape, 24, device=device).bfloat16() for shape in ((1, 5), (99,)))
        weight, targets = weight.requires_grad_(), torch.arange(5, device=device)[None]
        (head_losses(hidden, weight, targets, None, kernels).total / 3).backward()
        move_gradient(kernels, result := torch.ones_like(weight, dtype=torch.float32), weight)
        assert weight.grad is None
        return result - 1

    assert_close(total(FUSED), total(PLAIN), 1e-3)


def test_the_heads_gradient_is_scaled_and_added_as_by_pytorch(on_kernels):
    on_kernels(_check_gradient_passes)


def _check_loss(device, vocabulary, dtype, tolerance):
    logits = (5 * torch.randn(6, vocabulary, device=device) + 80).to(dtype)
    logits[0, : vocabulary - 2] = -math.inf
    targets = torch.randint(vocabulary, (7, 1), device=device)[1:]
    targets[0] = vocabulary - 1
    scale = torch.tensor([[1.0]] * 5 + [[0.0]], device=device) / 3
    exact = logits.double().requires_grad_()
    expected = F.cross_entropy(exact, targets[:, 0], reduction="none")[:, None]
    (expected * scale).sum().backward()
    assert_close(score_logits(logits, targets, scale, FUSED), expected, 1e-6)
    assert_close(logits, exact.grad, tolerance)
    assert not logits[-1].any()


@pytest.mark.parametrize("vocabulary", [7, 9001])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 4e-3)])
def test_the_loss_equals_fp64(on_kernels, vocabulary, dtype, tolerance):
    on_kernels(_check_loss, vocabulary, dtype, tolerance)


def _check_loss_faults(device):
    logits, targets = torch.randn(1, 9, device=device), torch.zeros(1, 1, dtype=torch.long, device=device)
    assert score_logits(logits, targets + 9, None, FUSED).isnan()
    assert score_logits(F.pad(logits, (0, 1), value=math.nan), targets, None, FUSED).isnan()


def test_the_loss_hides_no_fault(on_kernels):
    on_kernels(_check_loss_faults)


def _check_adamw(device, grad_dtype):
    def groups(weights):
        return [{"params": weights[:2], "weight_decay": 0.1}, {"params": weights[2:], "weight_decay": 0.0}]

    start = [0.02 * torch.randn(shape, device=device) for shape in ((3, 700), (1,), (33,))]
    ours, exact = [each.clone() for each in start], [each.double() for each in start]
    copies = {each: each.bfloat16() for each in ours}
    settings = {"lr": 1e-2, "betas": (0.9, 0.999), "eps": 1e-6}
    optimizer = AdamW(groups(ours), replace(compose().optim, **settings))
    optimizer.kernels, optimizer.copies, oracle = FUSED, copies, torch.optim.AdamW(groups(exact), **settings)
    for divisor in (1.0, 3.0, math.nan, 1.5):
        for weight, other in zip(ours, exact, strict=True):
            weight.grad_dtype = grad_dtype
            weight.grad = (1e-5 * torch.randn_like(weight)).to(grad_dtype)
            other.grad = weight.grad.double() / divisor
        given = torch.tensor(divisor, device=device)
        assert optimizer.guard(given, given.isnan())
        optimizer.step()
        if not math.isnan(divisor):
            oracle.step()
    for first, weight, other in zip(start, ours, exact, strict=True):
        assert_close(weight - first, other - first)
        assert_close(optimizer.state[weight], oracle.state[other])
    assert all(torch.equal(copy, weight.bfloat16()) for weight, copy in copies.items())


@pytest.mark.parametrize("grad_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_adamw_equals_pytorchs_in_fp64(on_kernels, grad_dtype):
    on_kernels(_check_adamw, grad_dtype)


def _check_symmetric_product(device, size, depth):
    from moe.kernels.step.muon import symmetric_product

    matrices = torch.randn(2, size, depth, device=device).bfloat16() / depth**0.5
    for stored in (matrices, matrices.mT.contiguous().mT):
        gram = symmetric_product(stored)
        assert_close(gram, matrices.double() @ matrices.double().mT, 4e-3)
    exact = 3 * torch.eye(size, device=device) - 2 * gram.double() + 0.5 * gram.double() @ gram.double()
    assert_close(symmetric_product(gram, (3.0, -2.0, 0.5)), exact, 4e-3)


@pytest.mark.parametrize(("size", "depth"), [(5, 7), (128, 64), (400, 150)])
def test_symmetric_products_equal_fp64(on_kernels, size, depth):
    on_kernels(_check_symmetric_product, size, depth)


def _check_muon(device, grad_dtype):
    config, start = compose(["optim=muon", "optim.lr=0.1"]).optim, 0.02 * torch.randn(2, 48, 40, device=device)
    for matrices in (1, 2):  # tall, and wide
        ours, plain = start.clone(), start.clone()
        fused, oracle = (
            Muon([{"params": [each], "role": "experts", "matrices": matrices}], config) for each in (ours, plain)
        )
        fused.dtype, fused.kernels, fused.copies = torch.bfloat16, FUSED, {ours: ours.bfloat16()}
        ours.grad_dtype = grad_dtype
        for divisor in (1.0, 3.0):
            ours.grad = torch.randn_like(ours).to(grad_dtype)
            plain.grad, given = ours.grad.float() / divisor, torch.tensor(divisor, device=device)
            fused.guard(given, given.isnan())
            fused.step()
            oracle.step()
        assert_close(fused.state[ours], oracle.state[plain])
        assert_close(ours - start, plain - start, 3e-2)  # as PyTorch's own Muon in bf16 is held to
        before = ours.clone()
        fused.guard(given * math.nan, given > 0)
        fused.step()
        assert torch.equal(ours, before) and torch.equal(fused.copies[ours], ours.bfloat16())


@pytest.mark.parametrize("grad_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_muon_equals_its_plain_form_in_fp32(on_kernels, grad_dtype):
    on_kernels(_check_muon, grad_dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(3, 384, 1024), (3, 2048, 1024)])
def test_the_iteration_at_real_sizes(shape):
    matrices = torch.randn(shape, device="cuda").bfloat16()
    assert_close(orthogonalize(matrices, 5, FUSED), orthogonalize(matrices.double(), 5), 3e-2)


def _make_sums(device, sum_dtype, width):
    sizes = {"tokens": 3000, "hidden": 528, "width": width} if device.type == "cuda" else {"tokens": 9, "hidden": 16}
    problem = make_problem(**sizes, experts=4, k=2, sentinels=0.2, device=device).to(device, torch.bfloat16)
    problem.ids[problem.ids == 1] = 4  # an idle expert's sum must stay as it is
    return problem, {name: torch.randn_like(problem.tensors[name], dtype=sum_dtype) for name in ("gate_up", "down")}


def _check_sums(device, sum_dtype, compiler, width=400):
    problem, sums = _make_sums(device, sum_dtype, width)
    before = {name: total.double() for name, total in sums.items()}
    apply = torch.compile(apply_backend, fullgraph=True, backend=compiler) if compiler else apply_backend
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in problem.tensors.items()}
    for _ in range(2):
        apply(BACKENDS["triton"], problem, leaves, gradient_sums=tuple(sums.values())).backward(problem.upstream)

    expected = solve(BACKENDS["reference"], problem.to(device, torch.float64))
    added = {name: sums[name] - before[name] if name in sums else leaf.grad for name, leaf in leaves.items()}
    assert_close(added, {name: 2 * expected[name] for name in leaves}, 1e-2)
    assert all(leaves[name].grad is None and not added[name][1].any() for name in sums)


@pytest.mark.parametrize("compiler", [None, "inductor"])
@pytest.mark.parametrize("sum_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_experts_add_to_running_sums(on_kernels, device, sum_dtype, compiler):
    on_kernels(_check_sums, sum_dtype, "aot_eager" if compiler and device.type == "cpu" else compiler)


@pytest.mark.gpu
@pytest.mark.parametrize("sum_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_narrow_experts_add_to_running_sums(sum_dtype):
    _check_sums(torch.device("cuda"), sum_dtype, None, width=336)


def _check_operator(device):
    problem, sums = _make_sums(device, torch.float32, 400)
    inputs, form = Inputs(**problem.tensors), ("swiglu", None, False)
    _, pre_activation, *schedule = operators.forward(*inputs, problem.ids, *form, None)
    wanted = [True, True, False, True, False, False]
    arguments = sums["gate_up"], None, problem.upstream, *inputs, problem.ids, pre_activation, schedule
    torch.library.opcheck(operators.backward_into, (*arguments, *form, *NO_CASTING, wanted))
    with pytest.raises(ValueError, match="A gradient's sum must be"):
        operators.forward(*inputs, problem.ids, *form, None, sums["down"], sums["gate_up"])


def test_opcheck_of_the_running_sums(on_kernels):
    on_kernels(_check_operator)
