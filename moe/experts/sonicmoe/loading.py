"""Finding a build of SonicMoE, once."""

import functools
import importlib
import importlib.metadata
import importlib.util
import os
import platform
import sys
from dataclasses import dataclass
from types import ModuleType

import torch

HUB_REPO, HUB_VERSION = "kernels-community/sonic-moe", 4
_DISTRIBUTIONS = ("triton", "kernels", "sonic-moe", "quack-kernels", "nvidia-cutlass-dsl", "apache-tvm-ffi")


class SonicUnavailable(Exception):
    """Says why, in words that follow "it"."""


@dataclass(frozen=True, eq=False)
class Build:
    source: str  # in words
    module: ModuleType
    from_hub: bool
    quack: ModuleType | None  # the `gemm_interface` of QuACK, the library that holds SonicMoE's matrix products


@functools.cache
def load_sonic() -> Build:
    """The installed `sonicmoe` package, or else the Hub kernel. A copy named in `LOCAL_KERNELS` wins over both."""
    entries = (entry.partition("=") for entry in os.environ.get("LOCAL_KERNELS", "").split(":"))
    local = {repo: folder for repo, _, folder in entries}.get(HUB_REPO)
    package = None if local else importlib.util.find_spec("sonicmoe")
    if not package and not importlib.util.find_spec("kernels"):
        raise SonicUnavailable(
            f"needs the `kernels` library{'' if local else ' or the `sonicmoe` package'}, which is not installed. "
            "Install the project's `kernels` extra: pip install '.[kernels]'."
        )
    if package:
        source = f"the `sonicmoe` package ({package.origin})"
    else:
        source = f"the Hub kernel {HUB_REPO} ({f'the copy in {local}' if local else f'version {HUB_VERSION}'})"
    try:
        module = importlib.import_module("sonicmoe") if package else _hub_kernel()
    except Exception as error:  # a download, a compiler stack and foreign code: any error can come out
        raise SonicUnavailable(f"could not load {source}: {describe(error)}\n{versions()}") from error

    symbols = {
        "moe_general_routing_inputs": getattr(module, "moe_general_routing_inputs", None),
        "enums.ActivationType": getattr(getattr(module, "enums", None), "ActivationType", None),
    }
    if missing := [name for name, symbol in symbols.items() if symbol is None]:
        raise SonicUnavailable(f"needs {' and '.join(missing)}, which {source} lacks.\n{versions()}")
    # A Hub kernel carries its own copy of QuACK.
    quack = sys.modules.get(f"{module.__name__}.quack.gemm_interface")
    if quack is None and package:
        quack = sys.modules.get("quack.gemm_interface")
    return Build(source, module, from_hub=not package, quack=quack)


def _hub_kernel() -> ModuleType:
    """From the cache if it is there. Left alone, `kernels` asks the Hub on every load, which a node may not reach."""
    import kernels
    from huggingface_hub import constants

    offline = constants.HF_HUB_OFFLINE
    constants.HF_HUB_OFFLINE = True
    try:
        # The publisher was checked when the cached copy was downloaded.
        return kernels.get_kernel(HUB_REPO, version=HUB_VERSION, trust_remote_code=[HUB_REPO])
    except (ValueError, FileNotFoundError) as error:  # how it reports a version, or a variant, that is not cached
        if offline:
            raise
        from_cache = describe(error)
    finally:
        constants.HF_HUB_OFFLINE = offline
    try:
        return kernels.get_kernel(HUB_REPO, version=HUB_VERSION)
    except Exception as error:
        error.add_note(f"Without the network: {from_cache}")
        raise


def describe(error: Exception) -> str:
    return "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])


def versions() -> str:
    """A sentence on what a build depends on. Most failures are a mismatch between two of these."""

    def version(name: str) -> str:
        try:
            return importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            return "absent"

    found = {"Python": platform.python_version(), "torch": torch.__version__, "CUDA": torch.version.cuda or "absent"}
    found |= {name: version(name) for name in _DISTRIBUTIONS}
    listed = ", ".join(f"{name} {number}" for name, number in found.items())
    return f"Versions: {listed}. docs/backends.md lists those that belong together."
