"""Calling an operator without the dispatcher, which costs the host as long as a short kernel takes to run."""

from collections.abc import Callable
from typing import Any

import torch

from moe.internals import is_transformed

_PLAIN = (torch.Tensor, torch.nn.Parameter, type(None))


def with_shortcut(
    operator: Any, run: Callable[..., Any], keep: Callable[..., None], differentiate: Callable[..., Any]
) -> Callable[..., Any]:
    """Registers `keep` and `differentiate` as the autograd of `operator`, whose body is `run`.

    The function that it returns uses the operator only if something watches. `differentiate` takes `dispatch` too.
    """
    operator.register_autograd(differentiate, setup_context=keep)

    class Undispatched(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> Any:
            output = run(*inputs)
            keep(ctx, inputs, output)
            return output

        @staticmethod
        def backward(ctx: Any, *grads: Any) -> Any:
            # With gradients on, a second derivative is wanted, and the backward operator refuses it.
            return differentiate(ctx, *grads, dispatch=torch.is_grad_enabled() or _is_watched(grads[0]))

    def call(*inputs: Any) -> Any:
        return operator(*inputs) if _is_watched(inputs[0]) else Undispatched.apply(*inputs)

    return call


def _is_watched(tensor: torch.Tensor | None) -> bool:
    """By a compiler, a subclass, a mode such as selective checkpointing's, a transform such as vmap, or a tracer."""
    return torch.compiler.is_compiling() or type(tensor) not in _PLAIN or is_transformed() or torch.jit.is_tracing()
