"""The real torch_npu wheel's schemas and meta kernels.

The wheel is downloaded and read, never installed or imported: without CANN it breaks `import torch`.
"""

import ast
import functools
import math
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from torch.utils._pytree import tree_map_only

from tests.npu.double import OPERATORS, VERSION

_SCHEMAS = "torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml"
_META_KERNELS = "torch_npu/op_plugin/meta/_meta_registrations.py"
_NAMESPACE = "torch_npu_wheel"
_NAMES = frozenset(operator.__name__ for operator in OPERATORS)


@functools.cache
def _fetch() -> Path | str:
    """The wheel, or why it could not be downloaded; a failure is cached too, so that only one test waits for it."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "moe-recipes"
    if cached := sorted(cache.glob(f"torch_npu-{VERSION}-*.whl")):
        return cached[0]
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as partial:
        # Only text is read from it, so one build serves every host.
        build = ["--only-binary=:all:", "--platform=manylinux_2_28_x86_64", "--python-version=3.11"]
        command = [sys.executable, "-m", "pip", "download", "--no-deps", "--retries=1", "--disable-pip-version-check"]
        result = subprocess.run(
            [*command, *build, f"--dest={partial}", f"torch-npu=={VERSION}"], capture_output=True, text=True
        )
        if result.returncode != 0:
            return result.stderr.strip().rpartition("\n")[2]
        (wheel,) = Path(partial).glob("*.whl")
        return wheel.replace(cache / wheel.name)


def _read(member: str) -> str:
    wheel = _fetch()
    if isinstance(wheel, str):
        pytest.skip(f"the torch_npu {VERSION} wheel cannot be downloaded: {wheel}")
    with zipfile.ZipFile(wheel) as archive:
        return archive.read(member).decode()


def _registered_names(function: ast.FunctionDef) -> set:
    """The operators in a function's `@impl(m, "name")` decorators."""
    nodes = [node for decorator in function.decorator_list for node in ast.walk(decorator)]
    return {node.value for node in nodes if isinstance(node, ast.Constant)}


def _meta_kernels() -> dict:
    # What the kernels import from torch_npu: the ids of quantized dtypes, and a suffix for error messages.
    quantized = ("hifloat8", "float4_e2m1fn_x2", "float4_e1m2fn_x2", "float8_e8m0fnu")
    scope = {
        "math": math,
        "torch": torch,
        "torch_npu": SimpleNamespace(**{name: object() for name in quantized}),
        "ErrCode": SimpleNamespace(VALUE=None),
        "ops_error": lambda code: "",
    }
    kernels = {}
    for node in ast.parse(_read(_META_KERNELS)).body:
        if not isinstance(node, ast.FunctionDef):
            continue
        names = _registered_names(node) & _NAMES
        if names or not node.decorator_list:  # the undecorated functions are the kernels' helpers
            node.decorator_list = []
            exec(compile(ast.Module([node], []), _META_KERNELS, "exec"), scope)
            kernels.update(dict.fromkeys(names, scope[node.name]))
    return kernels


@functools.cache
def _library() -> torch.library.Library:
    """The cache also keeps the library, and so its registrations, alive."""
    entries = yaml.load(_read(_SCHEMAS), getattr(yaml, "CSafeLoader", yaml.SafeLoader))["custom"]
    schemas = {entry["func"].partition("(")[0]: entry["func"] for entry in entries}
    kernels = _meta_kernels()
    library = torch.library.Library(_NAMESPACE, "DEF")
    for name in _NAMES:
        library.define(schemas[name])
        library.impl(name, kernels[name], "Meta")
    return library


def _operator(name: str):
    _library()
    return getattr(getattr(torch.ops, _NAMESPACE), name).default


def schema(name: str) -> torch.FunctionSchema:
    return _operator(name)._schema


def replay(call):
    """Binds a recorded call to the wheel's schema and returns its meta kernel's outputs. Skips without the wheel."""
    return _operator(call.name)(*call.args, **call.kwargs)


def layout(outputs):
    """`outputs` with each tensor replaced by its shape and dtype, for `==`."""
    return tree_map_only(torch.Tensor, lambda tensor: (tuple(tensor.shape), tensor.dtype), outputs)
