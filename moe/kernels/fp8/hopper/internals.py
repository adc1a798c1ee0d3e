"""Every use of a private part of Triton. PyTorch's version, which pyproject.toml bounds, sets Triton's."""

from typing import Any

from triton._C.libtriton import ir
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import tma


@builtin
def add_shared_to_global(
    target: tma.tensor_descriptor, place: list, source: gl.shared_memory_descriptor, _semantic: Any = None
) -> None:
    """What Triton's `atomic_add` on a descriptor compiles to. Gluon has no name for it up to version 3.7."""
    coordinates = _semantic._convert_to_ir_values(place, require_i64=False)
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, target.handle, coordinates, source.handle)
