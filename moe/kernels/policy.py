"""The one place that decides between a fused kernel and plain PyTorch, for all but the routed experts."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from moe.config.layer import RouterConfig, TopKConfig
from moe.kernels.attention.operators import LARGEST_HEAD
from moe.kernels.router.rule import KERNEL_SCORES, Rule
from moe.kernels.support import runs_fp8, runs_triton
from moe.registry import BACKENDS


@torch.compiler.assume_constant_result
def _has_kernels(device: torch.device) -> bool:
    return runs_triton(device)


@torch.compiler.assume_constant_result
def _has_fp8(device: torch.device) -> bool:
    return runs_fp8(device)


@dataclass(frozen=True)
class KernelPolicy:
    """Each method says whether that part uses its kernels on this input. A module holds one as `kernels`."""

    allowed: bool
    flash: bool = False  # plain causal attention goes to `flash-attn-4`. `resolve` has checked that it can

    def serves(self, tensor: Tensor) -> bool:
        """The loss and the optimizers' passes, which take any dtype."""
        return self.allowed and _has_kernels(tensor.device)

    def products(self, tensor: Tensor) -> bool:
        """The gate's and Muon's, which need tensor cores."""
        return tensor.dtype == torch.bfloat16 and self.serves(tensor)

    def passes(self, tensor: Tensor) -> bool:
        """Over a norm's input or a gradient. A compiler makes its own."""
        return not torch.compiler.is_compiling() and tensor.is_contiguous() and self.products(tensor)

    def fp8(self, tensor: Tensor) -> bool:
        """Casts to FP8 and their products, which are otherwise emulated."""
        return self.products(tensor) and _has_fp8(tensor.device)

    def rotary(self, heads: Tensor) -> bool:
        return heads.dtype == torch.bfloat16 and heads.shape[-1] % 2 == 0 and self.serves(heads)

    def documents(self, query: Tensor, value: Tensor) -> bool:
        """Attention within packed documents."""
        return max(query.shape[-1], value.shape[-1]) <= LARGEST_HEAD and self.products(query)

    def router(self, logits: Tensor, router: RouterConfig, topk: TopKConfig) -> bool:
        has_kernel = router.score in KERNEL_SCORES and topk.selection == "topk"
        return has_kernel and logits.dtype == torch.float32 and self.serves(logits)

    def apply_to(self, model: nn.Module) -> None:
        for module in model.modules():
            if hasattr(type(module), "kernels"):
                vars(module)["kernels"] = self


FUSED, PLAIN = KernelPolicy(True), KernelPolicy(False)


def policy_for(backend: str) -> KernelPolicy:
    """An oracle shares no kernel with what it checks."""
    return PLAIN if backend != "auto" and BACKENDS[backend].oracle else FUSED


def kernel_rule(router: RouterConfig, topk: TopKConfig) -> Rule:
    weighing = router.score, router.weights_sum_to_one, float(router.scale)
    return Rule(*weighing, topk.k, topk.groups, topk.keep_groups, topk.group_score_top)
