"""The FSDP2 and expert-parallel plan, applied from outside to a decoder on the meta device."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

from moe.config.layout import ParallelConfig
from moe.parallel.dispatch import DISPATCHERS
from moe.parallel.meshes import Meshes

DtypeOfRole = Callable[[str], torch.dtype]


def shard_decoder(decoder: Any, meshes: Meshes, config: ParallelConfig, dtype_of: DtypeOfRole) -> None:
    """Weights are gathered in the dtype of their role. Gradients are **summed** over ranks, in fp32."""
    dtype = dtype_of("attention")  # FSDP2 has one for each unit, and only the gates and the experts are units apart
    model = decoder.config
    # What a pass uses twice stays in the decoder's own unit, which is gathered for all of it.
    first = [] if model.tie_embeddings else [decoder.embed_tokens]
    last = [] if model.mtp_depth else [decoder.norm] if model.tie_embeddings else [decoder.norm, decoder.lm_head]
    stages = [[_shard(module, meshes.dense, dtype) for module in first]]
    for block in decoder.blocks():
        inner = _shard_moe_layer(block.mlp, meshes, config.dispatcher, dtype_of) if block.is_sparse else []
        stages.append([_shard(block, meshes.dense, dtype), *inner])
    stages.append([_shard(module, meshes.dense, dtype) for module in last])
    # FSDP2 would leave a root's weights gathered after a pass with no backward, where a checkpoint would find them.
    _shard(decoder, meshes.dense, dtype, reshard_after_forward=True)
    if config.prefetch:
        _prefetch([stage for stage in stages if stage])


def _shard_moe_layer(layer: Any, meshes: Meshes, dispatcher: str, dtype_of: DtypeOfRole) -> list[FSDPModule]:
    experts = layer.experts
    local_experts = len(experts.down_proj)
    if meshes.ep is not None:
        layer.dispatcher = DISPATCHERS[dispatcher](meshes.ep.get_group(), local_experts)
        local_experts //= meshes.ep.size()
        for name, whole in list(experts.named_parameters()):
            part = DTensor.from_local(whole.new_empty(local_experts, *whole.shape[1:]), meshes.ep, [Shard(0)])
            experts.register_parameter(name, nn.Parameter(part, whole.requires_grad))

    ranks = meshes.expert_fsdp.shape[-1]

    def placement(parameter: nn.Parameter) -> Shard:
        # Whole experts where they go round; with fewer experts than ranks, some ranks would hold nothing.
        return Shard(1 if local_experts % ranks and parameter.shape[1] % ranks == 0 else 0)

    return [
        _shard(layer.router.gate, meshes.dense, dtype_of(layer.router.role)),
        _shard(experts, meshes.expert_fsdp, dtype_of(experts.role), shard_placement_fn=placement),
    ]


def _shard(module: nn.Module, mesh: DeviceMesh, dtype: torch.dtype, **options: Any) -> FSDPModule:
    # Inputs are left alone: the routing weights and the rotary tables among them must stay fp32.
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    unit = fully_shard(module, mesh=mesh, mp_policy=policy, **options)
    # FSDP2 averages over its own mesh, which for the experts is not all the ranks. Its divide factor cannot mend that:
    # gloo lacks the reduction it needs, and a mesh of one rank divides twice. So it sums, and the loss is divided.
    unit.set_gradient_divide_factor(1.0)
    unit.set_force_sum_reduction_for_comms(True)
    return unit


def _prefetch(stages: Sequence[list[FSDPModule]]) -> None:
    for earlier, later in pairwise(stages):
        earlier[0].set_modules_to_forward_prefetch(later)
        later[0].set_modules_to_backward_prefetch(earlier)
