"""The views of the ranks: one for the experts, one for the other weights, and one for the batch."""

from dataclasses import dataclass
from typing import NamedTuple

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from moe.config.layout import Layout


class Groups(NamedTuple):
    """Those that this rank is in. None is this rank alone."""

    peers: dist.ProcessGroup | None = None  # hold the same blocks, and see other tokens
    sequence: dist.ProcessGroup | None = None  # see the other parts of the same sequences
    pipeline: dist.ProcessGroup | None = None  # see the same tokens, and hold the other blocks


ALONE = Groups()


@dataclass(frozen=True)
class Meshes:
    """Each spans at most this rank's peers."""

    dense: DeviceMesh  # FSDP2 for all but the experts
    expert_fsdp: DeviceMesh  # FSDP2 among the ranks that hold the same experts
    ep: DeviceMesh | None  # ranks that hold different experts: neighbours, so that tokens stay within a node
    experts: DeviceMesh  # the copies and `ep`: all the peers, where each holds its experts whole
    groups: Groups

    def process_groups(self) -> list[dist.ProcessGroup]:
        meshes = filter(None, (self.dense, self.expert_fsdp, self.ep))
        return [*(group for mesh in meshes for group in mesh.get_all_groups()), *filter(None, self.groups)]


def build_meshes(layout: Layout, device_type: str) -> Meshes:
    def view(**sizes: int) -> DeviceMesh:
        sizes = {"pp": layout.pp, **sizes} if layout.pp > 1 else sizes
        return init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))

    def fsdp_mesh(mesh: DeviceMesh, shard: str) -> DeviceMesh:
        return mesh["replicate", shard] if layout.replicate > 1 else mesh[shard]

    groups = Groups(peers=dist.group.WORLD)
    if layout.pp > 1:
        ranks = view(peers=layout.replicate * layout.shard)
        groups = Groups(peers=ranks.get_group("peers"), pipeline=ranks.get_group("pp"))
    if layout.cp > 1:
        groups = groups._replace(sequence=view(data=layout.data_ranks, cp=layout.cp).get_group("cp"))
    dense = fsdp_mesh(view(replicate=layout.replicate, shard=layout.shard), "shard")
    if layout.ep == 1:
        return Meshes(dense, dense, None, dense, groups)
    ranks = view(replicate=layout.replicate, expert_shard=layout.shard // layout.ep, ep=layout.ep)
    return Meshes(dense, fsdp_mesh(ranks, "expert_shard"), ranks["ep"], fsdp_mesh(ranks, "ep"), groups)
