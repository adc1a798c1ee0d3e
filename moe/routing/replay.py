"""Routing replay: the experts come from a record, and their weights from the current logits."""

import torch
from torch import Tensor

from moe.config.model import ModelConfig
from moe.errors import UserError, require


def check_expert_ids(expert_ids: Tensor, mask: Tensor, num_experts: int) -> None:
    """`expert_ids` [T, K] may hold anything where `mask` [T] is false.

    Reading them waits for the device, which a compiled or a recorded graph cannot. PyTorch's own check of an index
    stops those.
    """
    if expert_ids.is_floating_point() or expert_ids.dtype == torch.bool:
        raise UserError(f"expert_ids must be integers, and are {expert_ids.dtype}.")
    if not _is_readable(expert_ids):
        return
    used = expert_ids.long()[mask]
    if len(outside := used[(used < 0) | (used >= num_experts)]):
        raise UserError(
            f"expert_ids holds {int(outside[0])} for a real token, and the experts are 0 to {num_experts - 1}. "
            "Give every real token's experts, and mask the padding."
        )


def by_layer(record: Tensor, tokens: Tensor, model: ModelConfig, k: int) -> Tensor:
    """An inference engine's `record` for `tokens` [B, S] -> [L, B, S, K], over the L MoE layers.

    It is [B * S, layers, K] or [B, S, layers, K], and may have unused places for the dense layers too.
    """
    sparse, (batch, length) = model.moe_layers, tokens.shape
    shapes = [
        (*rows, layers, k) for rows in ((batch * length,), tokens.shape) for layers in (len(sparse), model.layers)
    ]
    require(
        record.shape in shapes,
        f"Expected expert_ids of [tokens, MoE layers, k], which is {list(shapes[0])} or {list(shapes[2])} here, "
        f"but got {list(record.shape)}.",
    )
    record = record.reshape(batch, length, *record.shape[-2:]).movedim(2, 0)
    record = record if len(record) == len(sparse) else record[sparse]
    require(
        not _is_readable(record) or bool(record.long().sort().values.diff().all()),
        f"expert_ids names an expert twice for one token. Give each token {k} different experts in every MoE layer.",
    )
    return record


def _is_readable(ids: Tensor) -> bool:
    return not (torch.compiler.is_compiling() or (ids.is_cuda and torch.cuda.is_current_stream_capturing()))
