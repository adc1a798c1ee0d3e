"""Every use of a private part of PyTorch. pyproject.toml bounds the versions on which these are known to hold."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.fx.experimental.symbolic_shapes import guard_scalar

__all__ = ["compute_local_shape_and_global_offset", "guard_scalar"]

# One launch for a list of tensors.
add_to_each, multiply_each = torch._foreach_add_, torch._foreach_mul_
norm_of_each, zero_each, copy_each = torch._foreach_norm, torch._foreach_zero_, torch._foreach_copy_

scaled_mm = torch._scaled_mm  # of FP8 matrices

# What every module has in its `__dict__` for PyTorch's own use.
MODULE_BOOKKEEPING = {*vars(nn.Module()), "_compiled_call_impl"} - {"training"}


def is_transformed() -> bool:
    """By a dispatch mode, such as selective checkpointing's, or by a transform such as vmap."""
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._are_functorch_transforms_active()


def is_being_compiled() -> bool:
    """By any stage of torch.compile, also one that runs Python code itself, as AOTAutograd does."""
    return torch._guards.TracingContext.try_get() is not None


def is_inside_custom_function() -> bool:
    """The forward of an `autograd.Function`, as in a reentrant checkpoint, which turns off both modes of autograd."""
    return not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def version(tensor: Tensor) -> int:
    """Rises with every change in place that PyTorch makes."""
    return tensor._version


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """The module's live table, which takes a replacement without the checks and hooks of `setattr`."""
    return module._parameters


def own_parts(module: nn.Module) -> Sequence[tuple[str, Any]]:
    """Its attributes, parameters, buffers and children, in a way that torch.compile can trace."""
    return [*module.__dict__.items(), *module._parameters.items(), *module._buffers.items(), *module._modules.items()]


@contextlib.contextmanager
def fsdp_paused(model: nn.Module) -> Iterator[None]:
    """Takes FSDP2's two hooks off each of its units, and then puts them back as the outermost ones."""
    paused = []
    unit: Any
    for unit in (each for each in model.modules() if isinstance(each, FSDPModule)):
        state = unit._get_fsdp_state()
        before, after = state._pre_forward_hook_handle.id, state._post_forward_hook_handle.id
        paused.append((unit, before, unit._forward_pre_hooks.pop(before), after, unit._forward_hooks.pop(after)))
    try:
        yield
    finally:
        for unit, before, pre_hook, after, post_hook in paused:
            unit._forward_pre_hooks[before], unit._forward_hooks[after] = pre_hook, post_hook
            unit._forward_pre_hooks.move_to_end(before, last=False)


class KeepsBuffersInFp32(nn.Module):
    """Its own buffers follow a move to another device, but neither a cast nor the dtype of an assigned state."""

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        before = dict(self.named_buffers(recurse=False))
        super()._apply(fn, *args, **kwargs)
        for name, buffer in list(self.named_buffers(recurse=False)):
            if buffer.dtype != torch.float32:
                setattr(self, name, before[name].to(buffer.device))
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        for name, buffer in list(self.named_buffers(recurse=False)):
            setattr(self, name, buffer.float())
