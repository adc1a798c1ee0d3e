"""SonicMoE's fused kernels, for Hopper and later."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe.experts.backend import Hints, Workload
from moe.experts.sonicmoe.loading import SonicUnavailable, load_sonic
from moe.experts.weights import ExpertWeights
from moe.registry import register_backend

# Its enum also lists REGLU, but its kernels assert against it.
_ACTIVATIONS = ("swiglu", "geglu")
# Triton compiles once for token counts that 16 divides and again for the others.
_TOKEN_MULTIPLE = 16


def unsupported_reason(workload: Workload) -> str | None:
    if (reason := _unsupported_device_reason(workload.device)) is not None:
        return reason
    if workload.activation.name not in _ACTIVATIONS:
        return f"computes only {' and '.join(_ACTIVATIONS)}, and moe.activation={workload.activation.name}."
    if workload.dtype != torch.bfloat16:
        return f"computes in bf16, not in {workload.dtype}. Set trainer.precision=bf16."
    if workload.hidden % 8 or workload.width % 8:
        return f"needs multiples of 8 for model.hidden={workload.hidden} and model.expert_width={workload.width}."
    try:
        load_sonic()
    except SonicUnavailable as error:
        return str(error)
    return None


def _unsupported_device_reason(device: torch.device) -> str | None:
    need = "needs an NVIDIA GPU of compute capability 9.0 or later (Hopper: H100, H200)"
    if device.type != "cuda" or torch.version.hip:
        return f"{need}, and this run is on {'an AMD GPU' if device.type == 'cuda' else f'the {device.type.upper()}'}."
    major, minor = torch.cuda.get_device_capability(device)
    return None if major >= 9 else f"{need}, and {torch.cuda.get_device_name(device)} has {major}.{minor}."


@register_backend("sonicmoe", unsupported_reason=unsupported_reason, capturable=True, fused=True)
def compute(hidden: Tensor, expert_ids: Tensor, weights: Tensor, experts: ExpertWeights, hints: Hints) -> Tensor:
    tensors = [hidden, weights, experts.gate_up, experts.down]
    if experts.gate_up_bias is not None or experts.down_bias is not None:  # it takes both or neither
        for bias, matrix in ((experts.gate_up_bias, experts.gate_up), (experts.down_bias, experts.down)):
            tensors.append(matrix.new_zeros(matrix.shape[:2]) if bias is None else bias)
    call = _opaque if torch.compiler.is_compiling() else _call
    return call(tensors, expert_ids, experts.activation.name, experts.interleaved, hints.max_slots)


def _call(
    tensors: list[Tensor], expert_ids: Tensor, activation: str, interleaved: bool, max_slots: int | None
) -> Tensor:
    kernel = load_sonic()
    hidden, weights, gate_up, down, *biases = (tensor.contiguous() for tensor in tensors)
    num_tokens, num_experts = len(hidden), len(gate_up)
    if padding := -num_tokens % _TOKEN_MULTIPLE if num_tokens else _TOKEN_MULTIPLE:
        hidden, weights = F.pad(hidden, (0, 0, 0, padding)), F.pad(weights, (0, 0, 0, padding))
        expert_ids = F.pad(expert_ids, (0, 0, 0, padding), value=num_experts)

    # Some builds answer a sentinel with wrong gradients and no error, so the kernel never sees one.
    sentinel = expert_ids >= num_experts
    slots = torch.arange(expert_ids.numel(), device=hidden.device)
    tokens = slots // expert_ids.shape[1]
    scores = weights.masked_fill(sentinel, 0).flatten()
    ids = torch.where(sentinel.flatten(), slots % num_experts, expert_ids.flatten())
    if kernel.skips_orphans:
        # Sentinels go to the end and belong to no token. That costs no matrix work and no host sync.
        rows = None if max_slots is None else max(max_slots, _TOKEN_MULTIPLE)
        tokens, order = tokens.masked_fill(sentinel.flatten(), len(hidden)).sort(stable=True)
        tokens, order = tokens[:rows], order[:rows]
        scores, ids = scores.index_select(0, order), ids[order]
    else:
        # They are computed at weight 0, spread over the experts. Zero times NaN is NaN, hence the blanked rows.
        hidden = hidden.masked_fill(sentinel.all(1, keepdim=True), 0)

    gate_up_bias, down_bias = biases or (None, None)
    output, _ = kernel.function(
        hidden,
        scores,
        tokens.int(),
        ids.int(),
        gate_up.permute(1, 2, 0),
        gate_up_bias,
        down.permute(1, 2, 0),
        down_bias,
        E=num_experts,
        stream_id=None,
        activation_type=getattr(kernel.activations, activation.upper()),
        is_inference_mode_enabled=not torch.is_grad_enabled(),
        concat_layout=not interleaved,
    )
    if output.requires_grad:
        output.register_hook(Tensor.contiguous)  # its backward cannot read a broadcast gradient
    return output[:num_tokens] if padding else output


# SonicMoE cannot be traced, so torch.compile gets one operator for each direction. Its backward is reachable only
# through its own autograd graph, which an operator cannot hand on: the backward operator runs the forward again.


@torch.library.custom_op("moe::sonicmoe", mutates_args=())
def _opaque(
    tensors: list[Tensor], expert_ids: Tensor, activation: str, interleaved: bool, max_slots: int | None
) -> Tensor:
    with torch.no_grad():
        return _call(tensors, expert_ids, activation, interleaved, max_slots)


@torch.library.custom_op("moe::sonicmoe_backward", mutates_args=())
def _opaque_backward(
    grad: Tensor, tensors: list[Tensor], expert_ids: Tensor, activation: str, interleaved: bool, max_slots: int | None
) -> list[Tensor]:
    with _autograd_inside_operator():
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        grads = torch.autograd.grad(_call(leaves, expert_ids, activation, interleaved, max_slots), leaves, grad)
    return [each.contiguous() for each in grads]


@contextlib.contextmanager
def _autograd_inside_operator() -> Iterator[None]:
    """An operator's body runs with the dispatcher's autograd keys excluded, which `enable_grad` does not undo."""
    keys = torch._C.DispatchKey
    excluded = (
        torch._C._dispatch_tls_local_exclude_set().remove(keys.AutogradFunctionality).remove(keys.ADInplaceOrView)
    )
    with (
        torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),  # not an outer checkpoint's
    ):
        yield


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    tensors, expert_ids, *ctx.settings = inputs
    ctx.save_for_backward(*tensors, expert_ids)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    *tensors, expert_ids = ctx.saved_tensors
    return _opaque_backward(grad, tensors, expert_ids, *ctx.settings), None, None, None, None


_opaque.register_fake(lambda tensors, *_: tensors[0].new_empty(tensors[0].shape))
_opaque_backward.register_fake(lambda grad, tensors, *_: [tensor.new_empty(tensor.shape) for tensor in tensors])
_opaque.register_autograd(_backward, setup_context=_keep_inputs)
