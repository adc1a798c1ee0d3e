"""The copy of a rank's tensors in host memory, from which a checkpoint is written while training changes them."""

from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from moe.parallel.dtensor import to_local


class Staging:
    """Its buffers serve every save. They are not pinned: that would be a CUDA call of many seconds for a large model,
    which no other thread may make while a CUDA graph is recorded.
    """

    def __init__(self) -> None:
        self._copies: dict[str, Tensor] = {}
        self.reserved: Future[None] | None = None

    def reserve(self, state: dict[str, Tensor]) -> None:
        """In the background. The system hands out a page at its first use, which takes longer than the copy."""
        kinds = {name: (to_local(tensor).shape, tensor.dtype) for name, tensor in state.items()}

        def allocate() -> None:
            self._copies = {name: torch.zeros(shape, dtype=dtype) for name, (shape, dtype) in kinds.items()}

        pool = ThreadPoolExecutor(1)
        self.reserved = pool.submit(allocate)
        pool.shutdown(wait=False)

    @torch.no_grad()
    def copy(self, state: dict[str, Tensor], changes: bool) -> dict[str, Tensor]:
        """This rank's shards. Those in host memory need a copy only if the state `changes` before it is written."""
        if self.reserved is not None:
            self.reserved.result()
        shards = {name: to_local(tensor).detach() for name, tensor in state.items()}
        return {name: self._copy(name, each) if changes or not each.is_cpu else each for name, each in shards.items()}

    def _copy(self, name: str, shard: Tensor) -> Tensor:
        buffer = self._copies.get(name)
        if buffer is None or (buffer.shape, buffer.dtype) != (shard.shape, shard.dtype):
            buffer = self._copies[name] = torch.empty(shard.shape, dtype=shard.dtype)
        return buffer.copy_(shard)
