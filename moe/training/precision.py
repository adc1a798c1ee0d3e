"""bf16 copies of one device's fp32 weights, kept across steps, and the AdamW that keeps them current.

Autocast would cast every weight for every micro-batch, and cast its gradient back before adding it to the sum.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from moe.experts.module import Experts
from moe.routing.gate import Gate


class MixedPrecision:
    """The model keeps its fp32 parameters. Their `grad`, of `grad_dtype`, is where the copies' gradients add up.

    No tensor is ever replaced, so that a CUDA graph may hold their addresses.
    """

    def __init__(self, model: nn.Module, grad_dtype: torch.dtype) -> None:
        self.copies: dict[Tensor, nn.Parameter] = {}
        self._places: list[tuple[nn.Module, str, nn.Parameter]] = []
        self._sums: dict[Tensor, Tensor] = {}
        self._versions: dict[Tensor, int] = {}
        self._experts = [module for module in model.modules() if isinstance(module, Experts)]
        for module in model.modules():
            for name, master in module.named_parameters(recurse=False):
                if not isinstance(module, Gate):  # which computes in fp32
                    master.grad_dtype = grad_dtype
                    self.copies[master] = copy = nn.Parameter(torch.empty_like(master, dtype=torch.bfloat16))
                    copy.register_post_accumulate_grad_hook(functools.partial(_move_gradient, master))
                    self._places.append((module, name, master))
                self._sums[master] = torch.zeros_like(master, dtype=master.grad_dtype)

    def zero_gradients(self) -> None:
        """In place of `zero_grad`, before every step."""
        for master, total in self._sums.items():
            master.grad = total.zero_()

    def release(self) -> None:
        self.copies.clear()
        self._sums.clear()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Has the model compute with the copies."""
        for experts in self._experts:
            experts.gradient_sums = (experts.gate_up_proj.grad, experts.down_proj.grad)
        for module, name, master in self._places:
            if self._versions.get(master) != master._version:  # new, or loaded since: our optimizer leaves it alone
                self._versions[master] = master._version
                self.copies[master].detach().copy_(master.detach())
            module._parameters[name] = self.copies[master]
        try:
            yield
        finally:
            for module, name, master in self._places:
                module._parameters[name] = master
            for experts in self._experts:
                experts.gradient_sums = (None, None)


def _move_gradient(master: Any, copy: Tensor) -> None:
    if copy.grad is not None:  # None where the experts' kernels have added it already
        master.grad.add_(copy.grad)
        copy.grad = None


class CopyingAdamW(torch.optim.AdamW):
    """Fused AdamW, with its state and its two attributes for loss scaling, in a kernel that also writes `copies`."""

    def __init__(self, groups: list[dict[str, Any]], copies: dict[Tensor, nn.Parameter], **settings: Any) -> None:
        super().__init__(groups, fused=True, **settings)
        self.copies = copies
        for group in self.param_groups:
            for weight in group["params"]:
                moments = {"exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight)}
                self.state[weight] = {"step": weight.new_zeros(()), **moments}
        self.grad_scale, self.found_inf = weight.new_ones(()), weight.new_zeros(())

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        from moe.kernels.step.adamw import update

        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            states = [self.state[weight] for weight in group["params"]]
            counters = [state["step"] for state in states]
            torch._foreach_add_(counters, [1 - self.found_inf] * len(counters))
            steps = torch.stack(counters).double()
            corrections = [(1 - beta**steps).float() for beta in group["betas"]]
            scalars = torch.stack(torch.broadcast_tensors(self.found_inf, self.grad_scale, *corrections), 1)
            for weight, state, row in zip(group["params"], states, scalars, strict=True):
                update(weight, self.copies.get(weight), weight.grad, state["exp_avg"], state["exp_avg_sq"], row, group)
        return loss
