"""The order of the kernels, forward and backward."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from moe.kernels.experts import reductions, row_products
from moe.kernels.experts.buffers import Casting, Form, GradientSums, Inputs, Schedule, dense, empty_gradient
from moe.kernels.experts.schedule import build_schedule
from moe.kernels.experts.tiling import Tilings, choose_tilings
from moe.kernels.experts.weight_gradient import fill_weight_gradient
from moe.kernels.fp8.buffers import Scaled
from moe.kernels.fp8.casts import cast_rows, cast_weight


def run_forward(
    output: Tensor,
    pre_activation: Tensor,
    schedule: Schedule,
    inputs: Inputs,
    expert_ids: Tensor,
    form: Form,
    casting: Casting,
) -> None:
    """Fills the first three arguments."""
    if len(pre_activation) == 0:
        fill_idle(output, schedule)
        return
    hidden, weights, gate_up, down, gate_up_bias, down_bias = all_dense(inputs)
    expert_ids, tilings = expert_ids.contiguous(), _tilings(gate_up, down, casting)
    operands = _Operands(casting.fp8, schedule, transposed=False)

    build_schedule(expert_ids, len(gate_up), schedule)
    inner = row_products.project_up(
        operands.tokens(hidden), operands.matrix(gate_up, casting.gate_up_casts),
        gate_up_bias, pre_activation, schedule, form, tilings.up,
    )  # fmt: skip
    matrix = operands.matrix(down, casting.down_casts)
    rows = row_products.project(operands.rows(inner), matrix, schedule, tilings.plain)
    reductions.fill_combined(output, rows, schedule, weights, down_bias, expert_ids)
    reductions.clear_unused_rows(pre_activation, schedule)


def run_backward(
    grad: Tensor,
    pre_activation: Tensor,
    schedule: Schedule,
    inputs: Inputs,
    expert_ids: Tensor,
    form: Form,
    casting: Casting,
    wanted: list[str],
    sums: GradientSums = (None, None),
) -> dict[str, Tensor]:
    """The gradients of the `wanted` fields of `inputs`. Those of the two matrices are also added to any `sums`."""
    if len(pre_activation) == 0:
        return {name: empty_gradient(getattr(inputs, name)).zero_() for name in wanted}
    hidden, weights, gate_up, down, _, down_bias = all_dense(inputs)
    grad, tilings = grad.contiguous(), _tilings(gate_up, down, casting)
    operands = _Operands(casting.fp8, schedule, transposed=True)
    grads: dict[str, Tensor] = {}

    def result(name: str) -> Tensor:
        # Allocated as late as possible, so that it can reuse the memory of the row buffers before it.
        grads[name] = empty_gradient(getattr(inputs, name))
        return grads[name]

    def targets(name: str, total: Tensor | None) -> Iterator[tuple[Tensor, bool]]:
        """Where a matrix's gradient goes, and whether it is added there."""
        if total is not None:
            yield total, True
        if name in wanted:
            yield result(name), False

    upstream = operands.tokens(grad)
    grad_pre_activation, weighted, terms = row_products.back_through_activation(
        upstream, operands.matrix(down, casting.down_casts), weights, pre_activation, schedule, form, tilings.back
    )
    if "weights" in wanted:
        reductions.fill_routing_gradient(result("weights"), terms, grad, down_bias, expert_ids.contiguous(), schedule)
    if "gate_up_bias" in wanted:
        reductions.fill_bias_gradient(result("gate_up_bias"), grad_pre_activation, schedule)
    if "down_bias" in wanted:
        reductions.fill_bias_gradient(result("down_bias"), grad, schedule, weights)
    grad_rows = operands.rows(grad_pre_activation)
    del grad_pre_activation

    if "hidden" in wanted:
        matrix = operands.matrix(gate_up, casting.gate_up_casts)
        rows = row_products.project(grad_rows, matrix, schedule, tilings.plain)
        reductions.fill_combined(result("hidden"), rows, schedule)
        del rows, matrix
    for target, add in targets("down", sums[1]):
        fill_weight_gradient(target, upstream, operands.rows(weighted), schedule, tilings.down_gradient, add)
    del weighted
    for target, add in targets("gate_up", sums[0]):
        fill_weight_gradient(target.mT, operands.tokens(hidden), grad_rows, schedule, tilings.gate_up_gradient, add)
    return grads


class _Operands(NamedTuple):
    """What the products read in one pass: the tensors themselves, or their casts."""

    fp8: bool
    schedule: Schedule
    transposed: bool  # the matrices, as backward needs them

    def tokens(self, tokens: Tensor) -> Tensor | Scaled:
        """Cast before the gather, and so once for all their experts."""
        return cast_rows(tokens) if self.fp8 else tokens

    def rows(self, rows: Tensor) -> Tensor | Scaled:
        """A pass of its own, since a row's scale depends on all the tiles that wrote it."""
        return cast_rows(rows, in_use=self.schedule.totals[1:]) if self.fp8 else rows

    def matrix(self, matrix: Tensor, casts: Tensor | None) -> Tensor | Scaled:
        if self.fp8:
            return cast_weight(matrix, casts, self.transposed)
        return matrix.mT if self.transposed else matrix


def _tilings(gate_up: Tensor, down: Tensor, casting: Casting) -> Tilings:
    tilings = choose_tilings(gate_up, down)
    return tilings.for_fp8() if casting.fp8 else tilings


def fill_idle(output: Tensor, schedule: Schedule) -> None:
    """The results where there is no row, and so no kernel to launch."""
    for tensor in (output, *schedule):
        tensor.fill_(-1 if tensor is schedule.rows else 0)


def all_dense(inputs: Inputs) -> Inputs:
    return Inputs._make(None if tensor is None else dense(tensor) for tensor in inputs)
