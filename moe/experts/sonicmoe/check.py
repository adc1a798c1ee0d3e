"""Whether a path computes one small problem rightly: sentinels, an idle expert and a gradient sum included."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from moe.experts import reference
from moe.experts.activations import Activation
from moe.experts.backend import Compute, Hints
from moe.experts.sonicmoe.internals import not_compiling
from moe.experts.sonicmoe.loading import describe
from moe.experts.weights import ExpertWeights

_TOKENS, _HIDDEN, _WIDTH, _EXPERTS, _TOP_K = 96, 128, 64, 4, 2
_TOLERANCE = 2e-2  # by relative norm; bf16 gives 4e-3


def find_fault(compute: Compute, device: torch.device, biases: bool) -> str | None:
    """What is wrong, in words, or None."""
    # A new thread has none of the caller's modes: no autocast, inference mode, checkpoint hooks or tracing.
    with not_compiling(), ThreadPoolExecutor(1) as thread:
        try:
            errors = thread.submit(_relative_errors, compute, device, biases).result()
        except Exception as error:  # foreign code and its compiler: any error can come out
            return describe(error)
    wrong = [f"{name} {error:.2g}" for name, error in errors.items() if not error <= _TOLERANCE]
    return f"relative errors of {', '.join(wrong)}" if wrong else None


def _relative_errors(compute: Compute, device: torch.device, biases: bool) -> dict[str, float]:
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.bfloat16)

    ids = torch.rand(_TOKENS, _EXPERTS - 1, generator=generator).argsort()[:, :_TOP_K]  # the last expert is idle
    ids = ids.masked_fill(draw(_TOKENS, _TOP_K) > 0, _EXPERTS)
    upstream = draw(_TOKENS, _HIDDEN)
    tensors = {
        "hidden": draw(_TOKENS, _HIDDEN),
        "weights": draw(_TOKENS, _TOP_K).float(),
        "gate_up": draw(_EXPERTS, 2 * _WIDTH, _HIDDEN) * _HIDDEN**-0.5,
        "down": draw(_EXPERTS, _HIDDEN, _WIDTH) * _WIDTH**-0.5,
    }
    if biases:
        tensors |= {"gate_up_bias": draw(_EXPERTS, 2 * _WIDTH), "down_bias": draw(_EXPERTS, _HIDDEN)}
    expected = _solve(reference.compute, {name: each.float() for name, each in tensors.items()}, ids, upstream.float())

    tensors["hidden"][(ids == _EXPERTS).all(1)] = torch.nan
    tensors = {name: each.to(device) for name, each in tensors.items()}
    with torch.cuda.device_of(tensors["hidden"]), _nan_scratch():
        actual = _solve(compute, tensors, ids.to(device), upstream.to(device))
    return {name: float((actual[name].cpu() - each).norm() / each.norm()) for name, each in expected.items()}


def _solve(compute: Compute, tensors: dict[str, Tensor], ids: Tensor, upstream: Tensor) -> dict[str, Tensor]:
    """The output and every gradient. That of `gate_up` is added to a running sum, by `compute` or else by autograd."""
    leaves = {name: tensor.clone().requires_grad_() for name, tensor in tensors.items()}
    hidden, weights, gate_up, down, *biases = leaves.values()
    gate_up.grad = torch.ones_like(gate_up)
    gate_up_bias, down_bias = biases or (None, None)
    experts = ExpertWeights(gate_up, down, gate_up_bias, down_bias, activation=Activation())
    output = compute(hidden, ids, weights, experts, Hints(gradient_sums=(gate_up.grad, None)))
    output.backward(upstream)
    grads = {f"{name}'s gradient": leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}
    return {"the output": output.detach(), **grads}


@contextlib.contextmanager
def _nan_scratch() -> Iterator[None]:
    """In its deterministic mode, PyTorch fills what `torch.empty` hands out with NaN."""
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(mode or "warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
