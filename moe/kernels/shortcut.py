"""Calling an operator without the dispatcher, which costs the host as long as a short kernel takes to run."""

from collections.abc import Callable
from typing import Any

import torch

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def with_shortcut(
    operator: Any, run: Callable[..., Any], keep: Callable[..., None], differentiate: Callable[..., Any]
) -> Callable[..., Any]:
    """Registers `keep` and `differentiate` as the autograd of `operator`, whose body is `run`.

    The function that it returns goes through the operator only for a tracer. `differentiate` likewise takes `dispatch`.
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
            return differentiate(ctx, *grads, dispatch=torch.is_grad_enabled() or torch.compiler.is_compiling())

    def call(*inputs: Any) -> Any:
        traced = torch.compiler.is_compiling() or type(inputs[0]) not in _PLAIN
        return operator(*inputs) if traced else Undispatched.apply(*inputs)

    return call
