"""The two views of the ranks: one for the experts, one for everything else."""

from dataclasses import dataclass

from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from moe.config.layout import Layout


@dataclass(frozen=True)
class Meshes:
    dense: DeviceMesh  # FSDP2 for all but the experts
    expert_fsdp: DeviceMesh  # FSDP2 among the ranks that hold the same experts
    ep: DeviceMesh | None  # ranks that hold different experts: neighbours, so that tokens stay within a node
    experts: DeviceMesh  # the copies and `ep`: all the ranks, where each holds its experts whole


def build_meshes(layout: Layout, device_type: str) -> Meshes:
    def fsdp_mesh(mesh: DeviceMesh, shard: str) -> DeviceMesh:
        return mesh["replicate", shard] if layout.replicate > 1 else mesh[shard]

    ranks = init_device_mesh(device_type, (layout.replicate, layout.shard), mesh_dim_names=("replicate", "shard"))
    dense = fsdp_mesh(ranks, "shard")
    if layout.ep == 1:
        return Meshes(dense, dense, None, dense)
    shape = (layout.replicate, layout.shard // layout.ep, layout.ep)
    ranks = init_device_mesh(device_type, shape, mesh_dim_names=("replicate", "expert_shard", "ep"))
    return Meshes(dense, fsdp_mesh(ranks, "expert_shard"), ranks["ep"], fsdp_mesh(ranks, "ep"))
