"""Making SonicMoE's stand-in loadable by each of the adapter's two routes."""

import contextlib
import json
import shutil
import sys
import uuid
from pathlib import Path

import pytest

from moe.experts.sonicmoe import backend as sonicmoe
from moe.experts.sonicmoe import passes
from moe.experts.sonicmoe.loading import HUB_REPO, load_sonic
from tests.experts import plain_kernels

DOUBLE = Path(__file__).with_name("sonic_double")


def write_hub_kernel(folder):
    target = shutil.copytree(DOUBLE, folder / "build" / "torch-universal", ignore=shutil.ignore_patterns("__pycache__"))
    metadata = {"name": "sonic-moe", "id": f"_sonic_moe_{uuid.uuid4().hex}", "version": 4, "license": "MIT"}
    (target / "metadata.json").write_text(json.dumps(metadata | {"python-depends": [], "backend": {"type": "cpu"}}))
    return target


@contextlib.contextmanager
def sonic_from(route, folder, known=True, fault=None):
    """The stand-in as an installed `package`, or as a local copy of the `hub` kernel for the real `kernels` library.

    A build that is not `known` lacks the products that we call. `fault` spoils its public function.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sonicmoe, "_unsupported_device_reason", lambda device: None)
        patch.setattr(passes, "build_schedule", plain_kernels.build_schedule)
        patch.setattr(passes, "reductions", plain_kernels)
        if route == "package":
            target = shutil.copytree(DOUBLE, folder / "sonicmoe", ignore=shutil.ignore_patterns("__pycache__"))
            patch.syspath_prepend(folder)
            patch.delenv("LOCAL_KERNELS", raising=False)
            for name in _package_modules():
                patch.delitem(sys.modules, name)
        else:
            target = write_hub_kernel(folder)
            patch.setenv("LOCAL_KERNELS", f"{HUB_REPO}={folder}")
        _append(target / "__init__.py", f"fault = {fault!r}")
        if not known:
            _append(target / "quack" / "gemm_interface.py", "del gemm_tuned")
        load_sonic.cache_clear()
        try:
            yield target
        finally:
            load_sonic.cache_clear()
            if route == "package":
                for name in _package_modules():
                    del sys.modules[name]


def _package_modules():
    return [name for name in sys.modules if name.partition(".")[0] == "sonicmoe"]


def _append(path, line):
    path.write_text(f"{path.read_text()}{line}\n")
