"""The runner that a config asks for."""

from typing import cast

import torch

from moe.config.schema import Config
from moe.model.decoder import Decoder
from moe.model.roles import described_parameters
from moe.parallel.keeping import Keeper
from moe.parallel.meshes import Meshes
from moe.training.precision import MixedPrecision
from moe.training.step.pipeline import Pipeline, PipelineStep
from moe.training.step.runners import BoundedStep, CudaGraphStep, EagerStep, KeepingStep


def build_runner(
    config: Config, decoder: Decoder, device: torch.device, meshes: Meshes | None, pipeline: Pipeline | None
) -> EagerStep:
    """`config` has no `auto` left, and `decoder` is on its device."""
    parallel, passes = config.parallel, CudaGraphStep(device) if config.trainer.cuda_graph else EagerStep()
    if meshes is None:
        return passes
    keeper = _keeper(config, decoder, meshes) if parallel.keeps_weights else None
    if pipeline:
        fast = eager = cast(EagerStep, PipelineStep(pipeline, keeper))
    else:
        fast, eager = (KeepingStep(keeper, each) if keeper else each for each in (passes, EagerStep()))
    if parallel.max_load is None or config.layout.ep == 1:
        return fast
    return BoundedStep(fast, eager, decoder, parallel.max_load, device)


def _keeper(config: Config, decoder: Decoder, meshes: Meshes) -> Keeper:
    precision = MixedPrecision(config)
    dtypes: dict[torch.Tensor, torch.dtype] = {
        each.parameter: precision.compute_dtype(each.role) for each in described_parameters(decoder)
    }
    return Keeper(decoder, meshes, config.parallel, dtypes, precision.kernels)
