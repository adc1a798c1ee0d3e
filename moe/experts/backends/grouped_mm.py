"""Rows sorted by expert, and PyTorch's grouped matrix product.

That product leaves the rows past its last group unwritten, forward and backward. Those are the sentinels' rows: they
cost no matrix work, hold garbage throughout, and are masked wherever they could reach a result.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe.experts.backend import Workload
from moe.experts.permutation import Permutation, collect, sort_slots, spread
from moe.experts.weights import ExpertWeights

_ALIGNMENT = 16  # bytes, of every matrix row


def obstacle(workload: Workload) -> str | None:
    if workload.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return f"has no product for {workload.dtype}."
    return None


def compute(
    hidden: Tensor, expert_ids: Tensor, weights: Tensor, experts: ExpertWeights, max_slots: int | None
) -> Tensor:
    order = sort_slots(expert_ids, experts.num_experts).trimmed(max_slots)
    row_weights = weights.masked_fill(~order.live, 0).flatten().index_select(0, order.slots)[:, None]  # [R, 1]

    pre_activation = _linear(spread(hidden, order), experts.gate_up, order.ends)
    # Weighting commutes with the down projection. Done first, it leaves no [R, H] output to keep for backward.
    inner = experts.activate(_add_bias(pre_activation, experts.gate_up_bias, order)) * row_weights
    rows = _linear(inner.to(hidden.dtype), experts.down, order.ends)
    return collect(_add_bias(rows, experts.down_bias, order, row_weights), order)


def _add_bias(rows: Tensor, bias: Tensor | None, order: Permutation, scale: Tensor | float = 1.0) -> Tensor:
    if bias is None:
        return rows
    # Sentinels read an extra row, which takes their gradient with it. fp32, because backward sums many rows.
    table = F.pad(bias.float(), (0, 0, 0, 1))
    return (rows + F.embedding(order.destinations.clamp(max=len(bias)), table) * scale).to(rows.dtype)


def _linear(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """[R, in] by [E, out, in] -> [R, out], for any widths."""
    _, outputs, inputs = weight.shape
    multiple = _ALIGNMENT // rows.element_size()
    if outputs % multiple or inputs % multiple:
        rows = F.pad(rows, (0, -inputs % multiple))
        weight = F.pad(weight, (0, -inputs % multiple, 0, -outputs % multiple))
        return _product(rows, weight.mT, ends)[:, :outputs]
    return _product(rows, weight.mT, ends)


@torch.library.custom_op("moe::grouped_mm", mutates_args=())
def _product(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """`F.grouped_mm`, which on its own compiles only in bf16 and fails on a gradient that is not contiguous."""
    if left.numel() == 0:
        return _result_like(left, right, ends).zero_()
    return F.grouped_mm(left, right, offs=ends)


@_product.register_fake
def _result_like(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    groups = (ends.shape[0],) if right.ndim == 2 else ()  # two matrices: the groups divide the summed axis
    return left.new_empty(*groups, left.shape[0], right.shape[-1])


def _keep_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    rows, weight, ends = ctx.saved_tensors
    grad = grad.contiguous()
    grad_rows = _product(grad, weight.mT, ends) if ctx.needs_input_grad[0] else None
    grad_weight = _product(grad.mT, rows, ends).mT if ctx.needs_input_grad[1] else None
    return grad_rows, grad_weight, None


_product.register_autograd(_backward, setup_context=_keep_inputs)
