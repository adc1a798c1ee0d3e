"""How logits become experts and weights."""

from typing import NamedTuple

import torch
from torch import Tensor

# The score functions that `scores.py` implements.
KERNEL_SCORES = ("softmax", "topk_softmax", "sigmoid", "sqrtsoftplus")


class Rule(NamedTuple):
    score: str
    renormalize: bool  # whether a token's weights sum to 1 before scaling
    scale: float
    k: int
    groups: int
    keep_groups: int
    group_score_top: int

    def check(self, logits: Tensor, bias: Tensor | None) -> None:
        """Refuses what would make a kernel compute another function, or reach outside its tensors."""
        if logits.dtype != torch.float32 or logits.ndim != 2:
            raise ValueError(f"The fused router needs fp32 logits [T, E]; got {logits.dtype} {list(logits.shape)}.")
        num_experts = logits.shape[1]
        if bias is not None and bias.shape != (num_experts,):
            raise ValueError(f"The bias has shape {list(bias.shape)}, but the logits have {num_experts} experts.")
        size, remainder = divmod(num_experts, self.groups)
        if (
            self.score not in KERNEL_SCORES
            or remainder
            or not 0 < self.k <= min(self.keep_groups * size, num_experts)
            or (self.keep_groups < self.groups and not 0 < self.group_score_top <= size)
        ):
            raise ValueError(f"The fused router cannot apply {self} to {num_experts} experts.")
