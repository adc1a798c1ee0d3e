"""The path for a build whose products we cannot call: its public function, with its own sort, sums and autograd."""

import functools
import sys
import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from moe.experts.backend import Hints
from moe.experts.sonicmoe.internals import autograd_inside_operator
from moe.experts.sonicmoe.loading import Build, load_sonic
from moe.experts.weights import ExpertWeights

_TRITON_TILES = {
    "token_gather_sum_kernel": {"BLOCK_K": 4, "BLOCK_H": 1024},
    "db1_kernel": {"BLOCK_TK": 32, "BLOCK_I": 256},
    "db2_and_ds_kernel": {"BLOCK_TK": 8},
}


def compute(
    hidden: Tensor, expert_ids: Tensor, weights: Tensor, experts: ExpertWeights, hints: Hints, *, sentinels: bool
) -> Tensor:
    """`sentinels` says whether the build may see any."""
    tensors = [hidden, weights, experts.gate_up, experts.down]
    if experts.gate_up_bias is not None or experts.down_bias is not None:  # it takes both or neither
        for bias, matrix in ((experts.gate_up_bias, experts.gate_up), (experts.down_bias, experts.down)):
            tensors.append(matrix.new_zeros(matrix.shape[:2]) if bias is None else bias)
    arguments = tensors, expert_ids, experts.activation.name, experts.interleaved, sentinels
    return _forward(*arguments)[0] if torch.compiler.is_compiling() else _call(*arguments)


def stop_tuning(build: Build) -> None:
    """Left alone, SonicMoE tunes for minutes at the start, and again for every new number of rows."""
    for name, module in list(sys.modules.items()):
        if not name.startswith(f"{build.module.__name__}.functional"):
            continue
        for product in {"gemm", "gemm_gated", "gemm_dgated"} & vars(module).keys():
            setattr(module, product, functools.partial(getattr(module, product), tuned=False))
        for kernel, tile in _TRITON_TILES.items():
            tuner: Any = getattr(module, kernel, None)
            if matches := [config for config in getattr(tuner, "configs", ()) if config.kwargs == tile]:
                tuner.configs = matches[:1]


def _call(tensors: list[Tensor], expert_ids: Tensor, activation: str, interleaved: bool, sentinels: bool) -> Tensor:
    hidden, weights, gate_up, down, *biases = (tensor.contiguous() for tensor in tensors)
    num_tokens, num_experts = len(hidden), len(gate_up)
    # A build may compile for each number of rows, so it sees only eight between one power of two and the next.
    multiple = max(16, 2 ** num_tokens.bit_length() // 16)
    if padding := -num_tokens % multiple if num_tokens else multiple:
        hidden, weights = F.pad(hidden, (0, 0, 0, padding)), F.pad(weights, (0, 0, 0, padding))
        expert_ids = F.pad(expert_ids, (0, 0, 0, padding), value=num_experts)

    sentinel = expert_ids >= num_experts
    slots = torch.arange(expert_ids.numel(), dtype=torch.int32, device=hidden.device)
    if sentinels:
        ids = expert_ids.flatten().clamp(max=num_experts)
    else:
        # They are computed at weight 0, spread over the experts. Zero times NaN is NaN, hence the blanked rows.
        ids = torch.where(sentinel.flatten(), slots % num_experts, expert_ids.flatten())
        hidden = hidden.masked_fill(sentinel.all(1, keepdim=True), 0)

    sonic = load_sonic().module
    gate_up_bias, down_bias = biases or (None, None)
    output, _ = sonic.moe_general_routing_inputs(
        hidden,
        weights.masked_fill(sentinel, 0).flatten(),
        slots // expert_ids.shape[1],
        ids.int(),
        gate_up.permute(1, 2, 0),
        gate_up_bias,
        down.permute(1, 2, 0),
        down_bias,
        E=num_experts,
        stream_id=None,
        activation_type=getattr(sonic.enums.ActivationType, activation.upper()),
        is_inference_mode_enabled=not torch.is_grad_enabled(),
        concat_layout=not interleaved,
    )
    if output.requires_grad:
        output.register_hook(Tensor.contiguous)  # its backward cannot read a broadcast gradient
    return output[:num_tokens] if padding else output


# SonicMoE cannot be traced, so torch.compile gets one operator for each direction. Its backward is reachable only
# through its own autograd graph, which an operator cannot return. Forward returns a one-byte ticket instead, and the
# graph waits here for as long as that ticket lives.
_graphs: weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[GradientEdge, list[Tensor]]]
_graphs = weakref.WeakKeyDictionary()


def _record(tensors: list[Tensor], *arguments: Any) -> tuple[Tensor, tuple[GradientEdge, list[Tensor]]]:
    with autograd_inside_operator():
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        output = _call(leaves, *arguments)
        return output.detach(), (get_gradient_edge(output), leaves)


@torch.library.custom_op("moe::sonicmoe_public", mutates_args=())
def _forward(
    tensors: list[Tensor], expert_ids: Tensor, activation: str, interleaved: bool, sentinels: bool
) -> tuple[Tensor, Tensor]:
    ticket = expert_ids.new_zeros(1, dtype=torch.int8)
    output, _graphs[ticket.untyped_storage()] = _record(tensors, expert_ids, activation, interleaved, sentinels)
    return output, ticket


@torch.library.custom_op("moe::sonicmoe_public_backward", mutates_args=())
def _backward(
    grad: Tensor,
    ticket: Tensor,
    tensors: list[Tensor],
    expert_ids: Tensor,
    activation: str,
    interleaved: bool,
    sentinels: bool,
) -> list[Tensor]:
    graph = _graphs.pop(ticket.untyped_storage(), None)
    if graph is None:  # a second backward, or a ticket that was offloaded and copied back
        _, graph = _record(tensors, expert_ids, activation, interleaved, sentinels)
    edge, leaves = graph
    with autograd_inside_operator():
        return [each.contiguous() for each in torch.autograd.grad([edge], leaves, [grad])]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    tensors, expert_ids, *ctx.settings = inputs
    ctx.save_for_backward(output[1], *tensors, expert_ids)


def _differentiate(ctx: Any, grad: Tensor, _: Any) -> tuple[Any, ...]:
    ticket, *tensors, expert_ids = ctx.saved_tensors
    return _backward(grad, ticket, tensors, expert_ids, *ctx.settings), None, None, None, None


_forward.register_fake(
    lambda tensors, ids, *_: (tensors[0].new_empty(tensors[0].shape), ids.new_empty(1, dtype=torch.int8))
)
_backward.register_fake(lambda grad, ticket, tensors, *_: [tensor.new_empty(tensor.shape) for tensor in tensors])
_forward.register_autograd(_differentiate, setup_context=_keep)
