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


def sees_only_its_own_gpus() -> bool:
    """Whether Slurm has a GPU for each task here, of which `srun --gpus-per-task` shows a task only its own."""
    is_a_task = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and "TORCHELASTIC_RUN_ID" not in os.environ
    return is_a_task and int(os.environ.get("SLURM_GPUS_ON_NODE", 0)) >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _adopt_slurm_task() -> None:
    """Makes the tasks of an `srun`, one per device, look as torchrun's ranks do."""
    env = os.environ
    if "LOCAL_RANK" in env or (tasks := int(env.get("SLURM_STEP_NUM_TASKS", 1))) == 1:
        return
    from lightning.fabric.plugins.environments import SLURMEnvironment  # an instance would refuse `srun -n`

    spread = env.get("SLURM_STEP_TASKS_PER_NODE", "")
    require("," not in spread, f"srun has put {spread} tasks on its nodes. Make them equal, with --ntasks-per-node.")
    nodes = env.get("SLURM_STEP_NODELIST") or env["SLURM_NODELIST"]
    env.setdefault("MASTER_ADDR", SLURMEnvironment.resolve_root_node_address(nodes))
    # Its own for each job and step that may share the node.
    env.setdefault(
        "MASTER_PORT", str(15000 + (int(env.get("SLURM_JOB_ID", 0)) + 101 * int(env.get("SLURM_STEP_ID", 0))) % 10000)
    )
    env.update(
        WORLD_SIZE=str(tasks),
        RANK=env["SLURM_PROCID"],
        LOCAL_RANK=env["SLURM_LOCALID"],
        GROUP_RANK=env["SLURM_NODEID"],
        LOCAL_WORLD_SIZE=str(tasks // int(env["SLURM_STEP_NUM_NODES"])),
    )
