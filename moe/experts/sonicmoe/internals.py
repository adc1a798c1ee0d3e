"""Every private part of PyTorch that this backend uses."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def autograd_inside_operator() -> Iterator[None]:
    """An operator's body runs with the dispatcher's autograd keys excluded, which `enable_grad` does not undo."""
    keys = torch._C.DispatchKey
    excluded = (
        torch._C._dispatch_tls_local_exclude_set().remove(keys.AutogradFunctionality).remove(keys.ADInplaceOrView)
    )
    with (
        torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor),  # not a checkpoint's
    ):
        yield


@contextlib.contextmanager
def not_compiling() -> Iterator[None]:
    """While Dynamo traces, `is_compiling()` is true even for code that it really runs, and SonicMoE refuses that."""
    compiling, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, False
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = compiling
