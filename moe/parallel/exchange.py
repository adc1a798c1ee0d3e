"""Differentiable collectives that leave the device free between their start and their end, in both directions.

Backward meets the two in the opposite order. So whatever forward computes in between, backward overlaps too.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

# Starts a collective on [rows, columns]; returns the buffer that it fills and the work to wait for.
Collective = Callable[[Tensor], tuple[Tensor, Any]]


def start(collective: Collective, gradient: Collective, *tensors: Tensor) -> Callable[[], tuple[Tensor, ...]]:
    """Starts `collective` on each tensor. The function returned waits, and gives the results."""
    wire = _Wire()
    ticket = _Start.apply(wire, collective, *tensors)
    return lambda: _Wait.apply(wire, gradient, ticket)


class _Wire:
    """What is under way: first the tensors, and later their gradients."""

    def send(self, collective: Collective, tensors: Sequence[Tensor]) -> Tensor:
        """Returns a ticket, which is empty, and only tells autograd what comes first."""
        self._pending = [collective(tensor.detach().contiguous()) for tensor in tensors]
        return tensors[0].new_empty(0)

    def receive(self) -> tuple[Tensor, ...]:
        pending, self._pending = self._pending, []
        for _, work in pending:
            work.wait()
        return tuple(result for result, _ in pending)


class _Start(torch.autograd.Function):
    """One node for all the tensors, so that every rank sends their gradients in the same order."""

    @staticmethod
    def forward(ctx: Any, wire: _Wire, collective: Collective, *tensors: Tensor) -> Tensor:
        ctx.wire = wire
        return wire.send(collective, tensors)

    @staticmethod
    def backward(ctx: Any, ticket: Tensor) -> Any:
        return None, None, *ctx.wire.receive()


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, wire: _Wire, gradient: Collective, ticket: Tensor) -> Any:
        ctx.wire, ctx.gradient = wire, gradient
        return wire.receive()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return None, None, ctx.wire.send(ctx.gradient, grads)
