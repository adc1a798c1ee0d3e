"""The one place that decides whether the router, the gate and the rotary positions run as Triton kernels."""

import torch

from moe.config.layer import RouterConfig, TopKConfig
from moe.kernels.router.rule import KERNEL_SCORES, Rule
from moe.kernels.support import runs_triton


@torch.compiler.assume_constant_result
def fuses(part: str, device: torch.device, dtype: torch.dtype, score: str | None = None) -> bool:
    """Whether the "gate", the "rotary" or the "router" uses its kernels on an input of `dtype`."""
    if part != "router":
        return dtype == torch.bfloat16 and runs_triton(device)
    return dtype == torch.float32 and score in KERNEL_SCORES and runs_triton(device)


def kernel_rule(router: RouterConfig, topk: TopKConfig) -> Rule:
    weighing = router.score, router.weights_sum_to_one, float(router.scale)
    return Rule(*weighing, topk.k, topk.groups, topk.keep_groups, topk.group_score_top)
