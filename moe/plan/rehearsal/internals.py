"""The private parts of torch.distributed that a process group written in Python needs."""

from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future  # type: ignore[attr-defined]


def finished_work() -> dist.Work:
    future: torch.futures.Future[None] = torch.futures.Future()
    future.set_result(None)
    return _create_work_from_future(future)


class PythonGroup(dist.ProcessGroup):
    """A subclass defines the collectives by their names in torch 2.13. These are the names that 2.11 calls."""

    def _allgather_base(self: Any, *arguments: Any) -> dist.Work:
        return self.all_gather_single(*arguments)

    def _reduce_scatter_base(self: Any, *arguments: Any) -> dist.Work:
        return self.reduce_scatter_single(*arguments)

    def alltoall_base(self: Any, *arguments: Any) -> dist.Work:
        return self.all_to_all_single(*arguments)

    @property
    def group_name(self) -> Any:
        """The base class keeps it in a backend, and this group has none."""
        return dist.distributed_c10d._world.pg_names[self]
