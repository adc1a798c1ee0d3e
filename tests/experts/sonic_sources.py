"""Making a SonicMoE build loadable by each of the adapter's two routes."""

import contextlib
import json
import shutil
import sys
import uuid
from pathlib import Path

import pytest

from moe.experts.sonicmoe import backend as sonicmoe
from moe.experts.sonicmoe.loading import HUB_REPO, load_sonic

DOUBLE = Path(__file__).with_name("sonic_double")


@contextlib.contextmanager
def sonic_from(route, folder, source=DOUBLE):
    """`source` as an installed `package`, or as a local copy of the `hub` kernel for the real `kernels` library."""
    with pytest.MonkeyPatch.context() as patch:
        if source == DOUBLE:
            patch.setattr(sonicmoe, "_unsupported_device_reason", lambda device: None)
        if route == "package":
            target = shutil.copytree(source, folder / "sonicmoe")
            patch.syspath_prepend(folder)
            patch.delitem(sys.modules, "sonicmoe", raising=False)
        else:
            target = shutil.copytree(source, folder / "build" / "torch-universal")
            metadata = {"name": "sonic-moe", "id": f"_sonic_moe_{uuid.uuid4().hex}", "version": 4, "license": "MIT"}
            (target / "metadata.json").write_text(
                json.dumps(metadata | {"python-depends": [], "backend": {"type": "cpu"}})
            )
            patch.setenv("LOCAL_KERNELS", f"{HUB_REPO}={folder}")
        load_sonic.cache_clear()
        try:
            yield target
        finally:
            load_sonic.cache_clear()
            if route == "package":
                sys.modules.pop("sonicmoe", None)
