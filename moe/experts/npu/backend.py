"""Huawei's Ascend NPUs, through torch_npu. docs/limits.md says what has and has not been run."""

import importlib
from types import ModuleType

import torch
from torch import Tensor

from moe.experts.backend import Hints, Workload
from moe.experts.grouped import differentiable, grouped_mlp, sorted_rows
from moe.experts.npu.permute import Permuted, permute_by_index, permute_dropless, permute_padded
from moe.experts.permutation import collect, sort_slots
from moe.experts.weights import ExpertWeights
from moe.registry import register_backend

MAX_LOCAL_EXPERTS = 1024
_MAX_WIDTH = 65_535
_MAX_FUSED_SLOTS, _MAX_FUSED_K = 16_777_214, 511
_ROUTING_MAP_OPERATORS = ("npu_moe_token_permute_with_routing_map", "npu_moe_token_unpermute_with_routing_map")


def torch_npu() -> ModuleType:
    return importlib.import_module("torch_npu")


def has_routing_map_operators() -> bool:
    return all(hasattr(torch_npu(), name) for name in _ROUTING_MAP_OPERATORS)


def unsupported_reason(workload: Workload) -> str | None:
    if not _is_npu(workload.device):
        return (
            f"needs an Ascend NPU with CANN and torch_npu, and this run is on {workload.device.type}. "
            "docs/ascend.md has the steps to install them."
        )
    if workload.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return f"has no product for {workload.dtype}."
    if max(workload.hidden, 2 * workload.width) > _MAX_WIDTH:
        return f"needs model.hidden and twice model.expert_width to be at most {_MAX_WIDTH}."
    return None


def _is_npu(device: torch.device) -> bool:
    return device.type == "npu"


@register_backend("npu", unsupported_reason=unsupported_reason)
@torch.compiler.disable  # PyTorch's compiler has no code generator for an NPU
def compute(hidden: Tensor, expert_ids: Tensor, weights: Tensor, experts: ExpertWeights, hints: Hints) -> Tensor:
    def activate(pre_activation: Tensor) -> Tensor:
        if experts.activation.name == "swiglu" and not experts.interleaved and len(pre_activation):
            return torch_npu().npu_swiglu(pre_activation)
        return experts.activate(pre_activation)

    rows, restore = _permute(hidden, expert_ids, weights, experts.num_experts, hints)
    # The fused operators sum every row, forward and backward, so those that count for nothing are zeroed at both ends.
    idle = rows.experts >= experts.num_experts
    rows = rows._replace(hidden=rows.hidden.masked_fill(idle[:, None], 0), weights=rows.weights.masked_fill(idle, 0))
    return restore(grouped_mlp(rows, experts, _product, activate).masked_fill(idle[:, None], 0))


def _permute(hidden: Tensor, ids: Tensor, weights: Tensor, num_experts: int, hints: Hints) -> Permuted:
    fits = 0 < ids.numel() <= _MAX_FUSED_SLOTS and ids.shape[1] <= _MAX_FUSED_K and hints.max_slots != 0
    if not (hints.fuse_permute and fits and has_routing_map_operators()):
        order = sort_slots(ids, num_experts).trimmed(hints.max_slots)
        return sorted_rows(hidden, weights, order), lambda values: collect(values, order)
    arguments = (torch_npu(), hidden.contiguous(), ids, weights, num_experts)
    if hints.capacity is not None:
        return permute_padded(*arguments, hints.capacity)
    if hints.max_slots is not None:
        return permute_by_index(*arguments, hints.max_slots)
    return permute_dropless(*arguments)


def _multiply(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    if right.ndim == 2:  # a weight gradient: `left` must stay the transposed view that it is
        group_type, right = 2, right.contiguous()
    else:
        group_type, left, right = 0, left.contiguous(), right if right.mT.is_contiguous() else right.contiguous()
    options = {"group_list": ends.long(), "group_list_type": 0, "group_type": group_type, "split_item": 2}
    return torch_npu().npu_grouped_matmul([left], [right], **options)[0]


# The operator has no backward of its own: it would leave the gradients None, with only a warning.
_product = differentiable("moe::npu_grouped_matmul", _multiply)
