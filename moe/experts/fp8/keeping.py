"""Casting weights to FP8 once for all the micro-batches of a step. Without this, each call casts its own."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from moe.kernels.fp8.buffers import empty_casts


class KeptCasts:
    """Of those `modules` that multiply in FP8. It allocates once, so that a CUDA graph may hold the addresses."""

    def __init__(self, modules: Iterable[nn.Module] = ()) -> None:
        self._owners: list[Any] = [module for module in modules if getattr(module, "fp8", False)]
        self._casts: dict[tuple[nn.Module, str], Tensor] = {}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Casts the matrices that the modules hold now, which must be plain tensors that stay as they are meanwhile."""
        for module in self._owners:
            module.casts = tuple(self._cast(module, name) for name in module.matrices)
        try:
            yield
        finally:
            for module in self._owners:
                del module.casts

    def _cast(self, module: Any, name: str) -> Tensor | None:
        weight = getattr(module, name).detach()
        if not module.kernels.fp8(weight):  # the emulation keeps nothing
            return None
        from moe.kernels.fp8.casts import fill_casts

        if (module, name) not in self._casts:
            self._casts[module, name] = empty_casts(weight)
        fill_casts(self._casts[module, name], weight)
        return self._casts[module, name]
