"""The FSDP2 and expert-parallel plan, applied from outside to a decoder on the meta device."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard

from moe.config.layout import ParallelConfig
from moe.parallel.dispatch import build_dispatcher
from moe.parallel.meshes import Meshes

DtypeOfRole = Callable[[str], torch.dtype]


def stages_of(decoder: Any) -> list[list[nn.Module]]:
    """FSDP2's units, in groups that are gathered together: a block comes with its gate and its experts.

    What a pass uses twice is in none of them. It stays in the decoder's own unit, which is gathered for all of it.
    """
    model = decoder.config
    first = [] if model.tie_embeddings or decoder.parts[0].start else [decoder.embed_tokens]
    last = [] if model.mtp_depth else [decoder.norm] if model.tie_embeddings else [decoder.norm, decoder.lm_head]
    blocks = [[each, each.mlp.router.gate, each.mlp.experts] if each.is_sparse else [each] for each in decoder.blocks()]
    return [stage for stage in (first, *blocks, last) if stage and stage[0] is not None]


def expert_axis(shape: Sequence[int], ep: int, ranks: int) -> int:
    """Along which `ranks` shard their common part of an experts' parameter.

    Whole experts where they go round; with fewer experts than ranks, some ranks would hold nothing.
    """
    return 1 if shape[0] // ep % ranks and shape[1] % ranks == 0 else 0


def shard_decoder(decoder: Any, meshes: Meshes, config: ParallelConfig, dtype_of: DtypeOfRole) -> None:
    """Weights are gathered in the dtype of their role. Gradients are **summed** over ranks, in fp32."""
    dtype = dtype_of("attention")  # FSDP2 has one for each unit, and only the gates and the experts are units apart
    for layer in decoder.moe_layers():
        if meshes.ep is not None:
            layer.dispatcher = build_dispatcher(config, meshes.ep.get_group(), layer.router.num_experts)
        _shard_experts(layer.experts, meshes, config, dtype_of(layer.experts.role))
        _shard(layer.router.gate, meshes.dense, dtype_of(layer.router.role))
    outside = [layer.experts for layer in decoder.moe_layers() if not isinstance(layer.experts, FSDPModule)]
    ignored = {parameter for experts in outside for parameter in experts.parameters()}
    stages: list[list[Any]] = [[each for each in stage if each not in outside] for stage in stages_of(decoder)]
    for unit in (unit for stage in stages for unit in stage if not isinstance(unit, FSDPModule)):
        _shard(unit, meshes.dense, dtype, ignored_params=ignored)
    # FSDP2 would leave a root's weights gathered after a pass with no backward, where a checkpoint would find them.
    _shard(decoder, meshes.dense, dtype, ignored_params=ignored, reshard_after_forward=True)
    if config.prefetch:
        # Left alone, a unit would prefetch whichever ran before it, even in a pass that has no backward.
        for unit in (unit for stage in stages for unit in stage):
            unit.set_modules_to_backward_prefetch([unit])
        after_a_gap = [decoder.layers[part.start] for part in decoder.parts[1:]]
        for earlier, later in (pair for pair in pairwise(stages) if pair[1][0] not in after_a_gap):
            earlier[0].set_modules_to_forward_prefetch(later)
            later[0].set_modules_to_backward_prefetch(earlier)


def _shard_experts(experts: nn.Module, meshes: Meshes, config: ParallelConfig, dtype: torch.dtype) -> None:
    ep, ranks = meshes.ep.size() if meshes.ep else 1, meshes.expert_fsdp.shape[-1]
    if ranks == 1 and config.keeps_weights:  # FSDP2 would only copy them; `moe.parallel.keeping` looks after them
        _divide(experts, meshes.experts)
        return
    if meshes.ep is not None:
        _divide(experts, meshes.ep)
    _shard(
        experts, meshes.expert_fsdp, dtype, shard_placement_fn=lambda each: Shard(expert_axis(each.shape, ep, ranks))
    )


def _divide(experts: nn.Module, mesh: DeviceMesh) -> None:
    """Among the ranks of the mesh's last axis."""
    placements = [*[Replicate()] * (mesh.ndim - 1), Shard(0)]
    for name, whole in list(experts.named_parameters()):
        part = DTensor.from_local(whole.new_empty(len(whole) // mesh.shape[-1], *whole.shape[1:]), mesh, placements)
        experts.register_parameter(name, nn.Parameter(part, whole.requires_grad))


def _shard(module: nn.Module, mesh: DeviceMesh, dtype: torch.dtype, **options: Any) -> None:
    # Inputs are left alone: the routing weights and the rotary tables among them must stay fp32.
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    unit = fully_shard(module, mesh=mesh, mp_policy=policy, **options)
    # FSDP2 averages over its own mesh, which for the experts is not all the ranks. Its divide factor cannot mend that:
    # gloo lacks the reduction it needs, and a mesh of one rank divides twice. So it sums, and the loss is divided.
    unit.set_gradient_divide_factor(1.0)
    unit.set_force_sum_reduction_for_comms(True)
