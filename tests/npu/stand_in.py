"""Letting the CPU pass for an NPU, with the double as its torch_npu."""

import contextlib
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest

from moe.experts.npu import backend as npu
from tests.npu.double import make_module


@contextlib.contextmanager
def npu_stand_in(routing_map_ops=True, cann="8.3.RC1"):
    module = make_module(routing_map_ops)
    module.__spec__ = ModuleSpec("torch_npu", None)
    module.npu = SimpleNamespace(device_count=lambda: 0, utils=SimpleNamespace(get_cann_version=lambda part: cann))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "torch_npu", module)
        patch.setattr(npu, "_is_npu", lambda device: True)
        yield module
