"""The functions inside QuACK's tuners, with their contract: rows outside every group are left as they were."""

from itertools import pairwise
from types import SimpleNamespace

import torch
import torch.nn.functional as F

GemmConfig = SimpleNamespace
calls = []  # (what was computed, over how many rows)


def _groups(kind, offsets, config):
    assert offsets.dtype == torch.int32 and config is not None
    calls.append((kind, int(offsets[-1])))
    return enumerate(slice(*ends) for ends in pairwise(offsets.tolist()))


def _order(tensor, name, concat_layout):
    """An index that makes one expert's operand alternate gate and up along the axis that is not contiguous."""
    if name not in (concat_layout or ()):
        return (slice(None),)
    axis = int(tensor.ndim == 2 and tensor.stride(-1) != 1)
    return *[slice(None)] * axis, torch.arange(tensor.shape[axis]).view(2, -1).T.flatten()


def _read(tensor, name, concat_layout):
    return tensor[_order(tensor, name, concat_layout)].float()


def _activate(pre, activation):
    gate, up = pre[:, 0::2], pre[:, 1::2]
    return {"swiglu": F.silu(gate), "geglu": F.gelu(gate, approximate="tanh")}[activation] * up


def _gemm(
    A,
    B,
    out,
    *,
    config,
    dynamic_scheduler,
    cu_seqlens_m=None,
    cu_seqlens_k=None,
    A_idx=None,
    add_to_output=False,
    concat_layout=None,
):
    if cu_seqlens_k is None:
        assert A.stride(-1) == out.stride(-1) == 1
        for expert, rows in _groups("rows", cu_seqlens_m, config):
            out[rows] = A[rows].float() @ _read(B[expert], "B", concat_layout)
        return
    assert A.stride(0) == B.stride(1) == 1
    for expert, rows in _groups("weight gradient", cu_seqlens_k, config):
        order = _order(out[expert], "out", concat_layout)
        product = A[:, A_idx[rows]].float() @ B[rows].float()
        out[expert][order] = (product + (out[expert][order] if add_to_output else 0)).to(out.dtype)


def _gemm_gated(
    A, B, *, preact_out, postact_out, bias, activation, cu_seqlens_m, A_idx, concat_layout, config, dynamic_scheduler
):
    for expert, rows in _groups("forward", cu_seqlens_m, config):
        pre = A[A_idx[rows]].float() @ _read(B[expert], "B", concat_layout)
        pre += 0 if bias is None else _read(bias[expert], "bias", concat_layout)
        preact_out[rows], postact_out[rows] = pre, _activate(pre, activation)


def _gemm_dgated(
    A,
    B,
    *,
    PreAct,
    dx_out,
    postact_out,
    colvec_scale,
    colvec_reduce,
    activation,
    cu_seqlens_m,
    A_idx,
    config,
    dynamic_scheduler,
):
    assert A.is_contiguous() and colvec_reduce
    reduced = torch.full_like(colvec_scale, torch.nan)
    for expert, rows in _groups("backward", cu_seqlens_m, config):
        grad, scale, pre = A[A_idx[rows]].float() @ B[expert].float(), colvec_scale[rows, None], PreAct[rows].float()
        gate, up = pre[:, 0::2], pre[:, 1::2]
        inner, activated = _activate(pre, activation), F.silu(gate)
        grad_gate = torch.ops.aten.silu_backward(grad * scale * up, gate)
        if activation == "geglu":
            activated = F.gelu(gate, approximate="tanh")
            grad_gate = torch.ops.aten.gelu_backward(grad * scale * up, gate, approximate="tanh")
        dx_out[rows, 0::2], dx_out[rows, 1::2] = grad_gate, grad * scale * activated
        postact_out[rows], reduced[rows] = inner * scale, (grad * inner).sum(1)
    return reduced


gemm_tuned, gemm_gated_tuned, gemm_dgated_tuned = (SimpleNamespace(fn=fn) for fn in (_gemm, _gemm_gated, _gemm_dgated))
