"""What torchrun or Slurm has said about this process, in its environment."""

import os

from moe.errors import require


def launched_ranks() -> tuple[int, int] | None:
    """Ranks per node and nodes, if a launcher started us as one of them."""
    _adopt_slurm_task()
    if "WORLD_SIZE" not in os.environ or "LOCAL_RANK" not in os.environ:
        return None
    world = int(os.environ["WORLD_SIZE"])
    devices = int(os.environ.get("LOCAL_WORLD_SIZE", world))
    require(world % devices == 0, f"The launcher has {devices} of {world} ranks here. Start equally many on each node.")
    return devices, world // devices


def _adopt_slurm_task() -> None:
    """Makes the tasks of an `srun`, one per device, look as torchrun's ranks do."""
    if "LOCAL_RANK" in os.environ or int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) == 1:
        return
    from lightning.fabric.plugins.environments import SLURMEnvironment

    slurm = SLURMEnvironment()
    os.environ.update(
        MASTER_ADDR=slurm.main_address,
        MASTER_PORT=str(slurm.main_port),
        WORLD_SIZE=str(slurm.world_size()),
        RANK=str(slurm.global_rank()),
        LOCAL_RANK=str(slurm.local_rank()),
        GROUP_RANK=str(slurm.node_rank()),
        LOCAL_WORLD_SIZE=str(slurm.world_size() // int(os.environ["SLURM_STEP_NUM_NODES"])),
    )
