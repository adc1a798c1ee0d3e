"""A CPU stand-in for SonicMoE with its contract and its bad habits: it cannot be traced, takes no sentinel and no
broadcast gradient, and computes only the rows that its index buffers name."""

import enum
from types import SimpleNamespace

import torch
import torch.nn.functional as F

__version__ = "0.1.2.post1"

enums = SimpleNamespace(ActivationType=enum.Enum("ActivationType", ["SWIGLU", "GEGLU", "REGLU"]))
rows_computed = []


def _metadata(tokens, experts, T, E, counts, offsets, row_tokens, row_slots, slot_rows, token_offsets):
    assert tokens.max() < T
    row_slots[:] = experts.argsort(stable=True)
    row_tokens[:], slot_rows[:] = tokens[row_slots], row_slots.argsort()
    counts[:] = experts.bincount(minlength=E)
    offsets[:] = F.pad(counts.cumsum(0), (1, 0))
    token_offsets[:] = F.pad(tokens.bincount(minlength=T).cumsum(0), (1, 0))


functional = SimpleNamespace(general_routing_router_metadata_triton=_metadata)


class _NoBroadcastGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, output):
        return output.clone()

    @staticmethod
    def backward(ctx, grad):
        assert grad.is_contiguous()
        return grad


def moe_general_routing_inputs(
    x,
    router_scores,
    token_indices,
    expert_indices,
    w1,
    b1,
    w2,
    b2,
    E,
    stream_id,
    activation_type,
    is_inference_mode_enabled=False,
    concat_layout=False,
):
    assert not torch.compiler.is_compiling()
    assert is_inference_mode_enabled != torch.is_grad_enabled()
    assert token_indices.dtype == expert_indices.dtype == torch.int32 and (token_indices.diff() >= 0).all()
    assert expert_indices.min() >= 0 and expert_indices.max() < E == w1.shape[2]
    assert w1.permute(2, 0, 1).is_contiguous() and w2.permute(2, 0, 1).is_contiguous() and (b1 is None) == (b2 is None)
    T, slots = len(x), len(router_scores)
    buffers = [torch.full((size,), -1, dtype=torch.int32) for size in (E, E + 1, slots, slots, slots, T + 1)]
    functional.general_routing_router_metadata_triton(token_indices, expert_indices, T, E, *buffers)
    counts, offsets, row_tokens, row_slots, slot_rows, token_offsets = buffers
    assert torch.equal(row_slots[slot_rows], torch.arange(slots, dtype=torch.int32))
    rows_computed.append(int(offsets[-1]))

    rows = []
    for expert in range(E):
        tokens = row_tokens[offsets[expert] : offsets[expert + 1]]
        pre = F.linear(x[tokens], w1[..., expert], None if b1 is None else b1[expert])
        gate, up = pre.chunk(2, -1) if concat_layout else (pre[:, 0::2], pre[:, 1::2])
        gate = {"SWIGLU": F.silu(gate), "GEGLU": F.gelu(gate, approximate="tanh")}[activation_type.name]
        rows.append(F.linear(gate * up, w2[..., expert], None if b2 is None else b2[expert]))
    used = int(token_offsets[-1])
    weighted = torch.cat(rows)[slot_rows[:used]] * router_scores[:used, None]
    owners = torch.arange(T).repeat_interleave(token_offsets.diff())
    return _NoBroadcastGradient.apply(torch.zeros(x.shape).index_add(0, owners, weighted).to(x.dtype)), counts
