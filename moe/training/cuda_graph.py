"""A micro-batch's forward and backward pass as one CUDA graph, so that the GPU never waits for its many launches."""

from collections.abc import Callable

import torch
from torch import Tensor


class CudaGraphStep:
    """Runs a function the first time, records it the second, and from then on replays that record.

    So it must always be given the same work, on inputs of the same shapes, and that work may change only tensors
    that stay where they are. The memory that the function uses stays set aside.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)  # the default stream cannot be recorded
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: list[Tensor] = []
        self._outputs: list[Tensor] = []

    def __call__(self, function: Callable[..., list[Tensor]], *inputs: Tensor) -> list[Tensor]:
        if not self._inputs:
            self._inputs = [tensor.clone() for tensor in inputs]
            return self._warm_up(function)
        for fixed, tensor in zip(self._inputs, inputs, strict=True):
            fixed.copy_(tensor)
        if self._graph is None:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, stream=self._stream):
                self._outputs = function(*self._inputs)
        self._graph.replay()
        return [tensor.clone() for tensor in self._outputs]

    def release(self) -> None:
        """Lets other work have that memory. The next call records anew."""
        self._graph, self._outputs = None, []

    def _warm_up(self, function: Callable[..., list[Tensor]]) -> list[Tensor]:
        """Compiling and tuning wait for the GPU, and so cannot be recorded."""
        main = torch.cuda.current_stream()
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            outputs = function(*self._inputs)
        main.wait_stream(self._stream)
        return [tensor.clone() for tensor in outputs]
