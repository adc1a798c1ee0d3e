"""The three ways to compute with a build, and the choice of the fastest that it gets right."""

import functools
import logging
import warnings

import torch

from moe.experts.backend import Compute
from moe.experts.sonicmoe import direct, public
from moe.experts.sonicmoe.check import find_fault
from moe.experts.sonicmoe.loading import Build, SonicUnavailable, versions

log = logging.getLogger(__name__)

PATHS: dict[str, Compute] = {
    "direct": direct.compute,
    "public": functools.partial(public.compute, sentinels=True),
    "masked": functools.partial(public.compute, sentinels=False),
}


@functools.cache
def choose_path(build: Build, device: torch.device) -> str:
    """A key of `PATHS`. The first call compiles the products, which the first step would do otherwise."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise SonicUnavailable("must run once before a CUDA graph records it, to check its build and to compile.")
    log.info(f"Checking {build.source}. With an empty cache, compiling it takes about half a minute.")
    fault = find_fault(PATHS["direct"], device, biases=False) if build.quack else "it has no QuACK that we know"
    if fault is None:
        return "direct"
    findings = [f"Calling its matrix products directly failed: {fault}."]

    public.stop_tuning(build)
    # The package's function follows a sentinel out of its buffers, which a process does not survive on a GPU.
    fault = _public_fault("public", device) if build.from_hub else "the package does not take them"
    if fault is None:
        return _slower("public", build, findings)
    findings.append(f"Passing it sentinels failed: {fault}.")

    if (fault := _public_fault("masked", device)) is not None:
        raise SonicUnavailable("\n".join([f"cannot compute with {build.source}: {fault}.", *findings, versions()]))
    findings.append("Sentinels are computed at weight 0, which multiplies the work under expert parallelism.")
    return _slower("masked", build, findings)


def _public_fault(path: str, device: torch.device) -> str | None:
    """With biases, a build computes the routing weights' gradient by other code."""
    return find_fault(PATHS[path], device, biases=False) or find_fault(PATHS[path], device, biases=True)


def _slower(path: str, build: Build, findings: list[str]) -> str:
    headline = f"backend=sonicmoe takes a slower path, through the public function of {build.source}."
    warnings.warn("\n".join([headline, *findings, versions()]), stacklevel=2)
    return path
