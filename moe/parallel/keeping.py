"""`parallel.keep_unsharded`: gathering weights, and reducing gradients, once for all the micro-batches of a step."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from moe.config.layout import ParallelConfig
from moe.internals import own_parameters
from moe.parallel.dtensor import to_local


class Keeper:
    """Of a decoder that `shard_decoder` was given with the same config. `dtype` is what the experts compute in."""

    def __init__(self, decoder: Any, config: ParallelConfig, dtype: torch.dtype) -> None:
        self._root, self._keeps_gradients, self._dtype = decoder, config.keeps_gradients, dtype
        every = [layer.experts for layer in decoder.moe_layers()]
        self._whole = [experts for experts in every if not isinstance(experts, FSDPModule)]
        self._summed = every if config.keeps_gradients else self._whole

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Around all the passes of a step, which must call `before_last_backward`. Every rank enters it together."""
        self._root.set_reshard_after_forward(False)
        self._root.set_reshard_after_backward(False)
        self._root.set_requires_gradient_sync(not self._keeps_gradients)
        self._root.set_requires_all_reduce(False)
        with contextlib.ExitStack() as stack:
            for experts in self._summed:
                stack.enter_context(_summing_in_place(experts, self._dtype))
            yield
        self._root.set_reshard_after_forward(True)  # or validation would leave the weights gathered
        for parameter in (parameter for experts in self._whole for parameter in experts.parameters()):
            if parameter.requires_grad and parameter.device_mesh.ndim > 1:  # over the copies of the model
                dist.all_reduce(to_local(parameter.grad), group=parameter.device_mesh.get_group(0))

    def before_last_backward(self) -> None:
        """That pass reduces each unit's gradient and frees its weights, while the units before it compute."""
        self._root.set_reshard_after_backward(True)
        self._root.set_requires_gradient_sync(True)


@contextlib.contextmanager
def _summing_in_place(experts: Any, dtype: torch.dtype) -> Iterator[None]:
    """Has the experts compute with plain tensors, and add to one fp32 gradient, as fused kernels do themselves.

    That gradient is the `grad` of the gathered weight, where FSDP2 looks for it, or of the master of whole experts.
    """
    masters = dict(experts.named_parameters())
    if isinstance(experts, FSDPModule):
        experts.unshard()
    sums: dict[str, Tensor] = {}
    for name, weight in dict(experts.named_parameters()).items():
        plain = nn.Parameter(to_local(weight.detach()).to(dtype), weight.requires_grad)
        if weight.requires_grad:
            weight.grad_dtype = torch.float32
            weight.grad = torch.zeros_like(weight, dtype=torch.float32)
            sums[name] = to_local(weight.grad)
            plain.register_post_accumulate_grad_hook(functools.partial(move_gradient, sums[name]))
        own_parameters(experts)[name] = plain
    experts.gradient_sums = sums.get("gate_up_proj"), sums.get("down_proj")
    try:
        yield
    finally:
        experts.gradient_sums = None, None
        own_parameters(experts).update(masters)


def move_gradient(total: Tensor, copy: Any) -> None:
    if copy.grad is not None:  # None where the experts' kernels have added it already
        total.add_(copy.grad)
        copy.grad = None
