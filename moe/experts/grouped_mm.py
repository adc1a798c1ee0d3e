"""Rows sorted by expert, and PyTorch's grouped matrix product."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe.experts.backend import Hints, Workload
from moe.experts.grouped import differentiable, grouped_mlp, sorted_rows
from moe.experts.permutation import collect, sort_slots
from moe.experts.weights import ExpertWeights
from moe.registry import register_backend

_ALIGNMENT = 16  # bytes, of every matrix row

# On its own, `F.grouped_mm` compiles only in bf16 and fails on a gradient that is not contiguous.
_aligned_product = differentiable("moe::grouped_mm", lambda left, right, ends: F.grouped_mm(left, right, offs=ends))


def unsupported_reason(workload: Workload) -> str | None:
    if workload.device.type not in ("cpu", "cuda"):
        return f"runs on CPUs and CUDA GPUs, not on {workload.device.type}."
    if workload.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return f"has no product for {workload.dtype}."
    return None


def _capturable(workload: Workload) -> bool:
    """Where PyTorch has no grouped kernel, it fetches the groups' sizes and loops over them."""
    return workload.dtype == torch.bfloat16 and torch.cuda.get_device_capability(workload.device)[0] in (9, 10)


@register_backend("grouped_mm", unsupported_reason=unsupported_reason, capturable=_capturable, adapters=True)
def compute(hidden: Tensor, expert_ids: Tensor, weights: Tensor, experts: ExpertWeights, hints: Hints) -> Tensor:
    order = sort_slots(expert_ids, experts.num_experts).trimmed(hints.max_slots)
    return collect(grouped_mlp(sorted_rows(hidden, weights, order), experts, _product, experts.activate), order)


def _product(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """[R, in] by [E, in, out] -> [R, out], for any widths."""
    _, inputs, outputs = weight.shape
    multiple = _ALIGNMENT // rows.element_size()
    if outputs % multiple or inputs % multiple:
        rows = F.pad(rows, (0, -inputs % multiple))
        weight = F.pad(weight, (0, -outputs % multiple, 0, -inputs % multiple))
        return _aligned_product(rows, weight, ends)[:, :outputs]
    return _aligned_product(rows, weight, ends)
