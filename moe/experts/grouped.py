"""The experts' MLP on rows sorted by expert, for any device's grouped matrix product.

Such a product leaves the rows past its last group unwritten, forward and backward. Those are the sentinels' rows: they
cost no matrix work and hold garbage throughout, which the caller keeps from reaching a result.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moe.experts.permutation import Permutation, spread
from moe.experts.weights import ExpertWeights

# (left, right, ends): rows [R, in] by [E, in, out] -> [R, out], or [out, R] by [R, in] -> [E, out, in]
Product = Callable[[Tensor, Tensor, Tensor], Tensor]


class SortedRows(NamedTuple):
    hidden: Tensor  # [R, H]
    weights: Tensor  # [R]
    experts: Tensor  # [R]; at or above E where a row counts for nothing
    ends: Tensor  # [E]: the row at which each expert's group ends


def sorted_rows(hidden: Tensor, weights: Tensor, order: Permutation) -> SortedRows:
    row_weights = weights.masked_fill(~order.live, 0).flatten().index_select(0, order.slots)
    return SortedRows(spread(hidden, order), row_weights, order.destinations, order.ends)


def grouped_mlp(
    rows: SortedRows, experts: ExpertWeights, product: Product, activate: Callable[[Tensor], Tensor]
) -> Tensor:
    """[R, H]: each row through its expert, times its weight."""
    weights, factors = rows.weights[:, None], experts.factors or ()

    def project(values: Tensor, matrix: Tensor, pair: tuple[Tensor, ...]) -> Tensor:
        result = product(values, matrix.mT, rows.ends)
        if pair:
            result = result + product(product(values, pair[0].mT, rows.ends), pair[1].mT, rows.ends)
        return result

    pre_activation = _add_bias(project(rows.hidden, experts.gate_up, factors[:2]), experts.gate_up_bias, rows)
    # Weighting commutes with the down projection. Done first, it leaves no [R, H] output to keep for backward.
    inner = (activate(pre_activation) * weights).to(rows.hidden.dtype)
    return _add_bias(project(inner, experts.down, factors[2:]), experts.down_bias, rows, weights)


def _add_bias(values: Tensor, bias: Tensor | None, rows: SortedRows, scale: Tensor | float = 1.0) -> Tensor:
    if bias is None:
        return values
    # Sentinels read an extra row, which takes their gradient with it. fp32, because backward sums many rows.
    table = F.pad(bias.float(), (0, 0, 0, 1))
    return (values + F.embedding(rows.experts.clamp(max=len(bias)), table) * scale).to(values.dtype)


def differentiable(name: str, multiply: Product) -> Product:
    """Registers `multiply` as an operator with a backward made of itself. It is never given zero rows."""

    def result_like(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
        groups = (ends.shape[0],) if right.ndim == 2 else ()  # two matrices: the groups divide the summed axis
        return left.new_empty(*groups, left.shape[0], right.shape[-1])

    @torch.library.custom_op(name, mutates_args=())
    def product(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
        return multiply(left, right, ends) if left.numel() else result_like(left, right, ends).zero_()

    def keep_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        rows, weight, ends = ctx.saved_tensors
        grad = grad.contiguous()
        grad_rows = product(grad, weight.mT, ends) if ctx.needs_input_grad[0] else None
        grad_weight = product(grad.mT, rows, ends).mT if ctx.needs_input_grad[1] else None
        return grad_rows, grad_weight, None

    product.register_fake(result_like)
    product.register_autograd(backward, setup_context=keep_inputs)
    return product
