"""torch_npu's fused permutes. Each returns the sorted rows, and the function that sums such rows into their tokens.

The operators can carry the routing weights, but only in the rows' dtype. Ours are fp32, so we index them ourselves.
"""

from collections.abc import Callable
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from moe.experts.grouped import SortedRows

Permuted = tuple[SortedRows, Callable[[Tensor], Tensor]]


def permute_dropless(npu: ModuleType, hidden: Tensor, ids: Tensor, weights: Tensor, num_experts: int) -> Permuted:
    """By routing map, into T * K rows."""
    # Every token needs exactly K experts in the map, so each column's sentinels get a make-believe expert of their own.
    spare = num_experts + torch.arange(ids.shape[1], device=ids.device)
    ids, columns = torch.where(ids < num_experts, ids, spare).sort(dim=1)  # the index counts experts in ascending order
    routing_map = ids.new_zeros(len(ids), num_experts + len(spare), dtype=torch.bool).scatter(1, ids, True)
    rows, _, index = npu.npu_moe_token_permute_with_routing_map(hidden, routing_map, num_out_tokens=ids.numel())

    def restore(values: Tensor) -> Tensor:
        return npu.npu_moe_token_unpermute_with_routing_map(values, index, list(hidden.shape))

    return _with_slots(rows, index, ids, weights.gather(1, columns), num_experts), restore


def permute_padded(
    npu: ModuleType, hidden: Tensor, ids: Tensor, weights: Tensor, num_experts: int, capacity: int
) -> Permuted:
    """By routing map, into E * C rows. Spare rows hold real tokens that were not routed there."""
    ids = ids.clamp(max=num_experts)

    def dense(values: Tensor) -> Tensor:  # [T, K] -> [T, E]
        return values.new_zeros(len(ids), num_experts + 1).scatter(1, ids, values)[:, :-1].contiguous()

    routing_map, capacity = dense(ids < num_experts), min(capacity, len(hidden))
    rows, _, index = npu.npu_moe_token_permute_with_routing_map(
        hidden, routing_map, num_out_tokens=num_experts * capacity, drop_and_pad=True
    )
    tokens = index.long().view(num_experts, capacity)
    experts = torch.arange(num_experts, device=ids.device)
    row_experts = torch.where(routing_map.T.gather(1, tokens), experts[:, None], num_experts)
    row_weights = dense(weights).T.gather(1, tokens)

    def restore(values: Tensor) -> Tensor:
        return npu.npu_moe_token_unpermute_with_routing_map(values, index, list(hidden.shape), drop_and_pad=True)

    return SortedRows(rows, row_weights.flatten(), row_experts.flatten(), (experts + 1) * capacity), restore


def permute_by_index(
    npu: ModuleType, hidden: Tensor, ids: Tensor, weights: Tensor, num_experts: int, max_slots: int
) -> Permuted:
    """Into `max_slots` rows. For tokens from other ranks, most of whose slots are sentinels."""
    ids = ids.clamp(max=num_experts)
    rows, index = npu.npu_moe_token_permute(hidden, ids.int(), num_out_tokens=min(max_slots, ids.numel()))

    def restore(values: Tensor) -> Tensor:
        # It wants all T * K rows back, and sums a token's rows only if it has weights for them.
        values = F.pad(values, (0, 0, 0, ids.numel() - len(values)))
        return npu.npu_moe_token_unpermute(values, index, probs=values.new_ones(ids.shape))

    return _with_slots(rows, index, ids, weights, num_experts), restore


def _with_slots(rows: Tensor, index: Tensor, ids: Tensor, weights: Tensor, num_experts: int) -> SortedRows:
    """`index` [T * K] is the row of each slot."""

    def by_row(values: Tensor) -> Tensor:
        return values.new_zeros(values.numel()).scatter(0, index.long(), values.flatten())[: len(rows)]

    row_experts = by_row(ids)
    ends = torch.searchsorted(row_experts, torch.arange(num_experts, device=ids.device), right=True)
    return SortedRows(rows, by_row(weights), row_experts, ends)
