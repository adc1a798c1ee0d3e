"""Checks of the fused gate that run both in the interpreter and on a GPU."""

import torch

from moe.kernels.gate import operators
from tests.support import assert_close, relative_error


def make_problem(device, tokens, width, experts, mean=0.0):
    """Hidden states, weight and the logits' gradient. With a `mean`, sums grow steadily and truncation shows."""
    hidden, weight, upstream = (
        torch.randn(shape, device=device) + mean for shape in ((tokens, width), (experts, width), (tokens, experts))
    )
    return hidden.bfloat16(), 0.02 * weight, 1e-6 * upstream


def solve(hidden, weight, upstream, product=operators.fused_gate):
    leaves = hidden.detach().requires_grad_(), weight.detach().requires_grad_()
    logits = product(*leaves)
    return logits.detach(), *torch.autograd.grad(logits, leaves, upstream)


def check(problem):
    logits, grad_hidden, grad_weight = solve(*problem)
    exact = solve(*(each.double() for each in problem), torch.nn.functional.linear)
    assert (logits.dtype, grad_hidden.dtype, grad_weight.dtype) == (torch.float32, torch.bfloat16, torch.float32)
    assert_close({"logits": logits, "weight": grad_weight}, {"logits": exact[0], "weight": exact[2]})
    # Hardly worse than rounding the exact gradient. Leaving out either low term would make it 1.4 times that.
    assert_close(grad_hidden, exact[1], 1.1 * relative_error(exact[1].bfloat16(), exact[1]))


def check_frozen(problem):
    expected = solve(*problem)
    for index in range(2):
        inputs = [each.detach().requires_grad_(place == index) for place, each in enumerate(problem[:2])]
        (grad,) = torch.autograd.grad(operators.fused_gate(*inputs), inputs[index], problem[2])
        assert torch.equal(grad, expected[1 + index])


def check_operators(problem):
    hidden, weight, upstream = problem
    torch.library.opcheck(operators.forward, (hidden.detach().requires_grad_(), weight.detach().requires_grad_()))
    torch.library.opcheck(operators.backward, (upstream, hidden, weight, True, True))
