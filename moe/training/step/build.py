"""The runner that a config asks for."""

import torch

from moe.config.schema import Config
from moe.model.decoder import Decoder
from moe.parallel.keeping import Keeper
from moe.training.precision import DTYPES
from moe.training.step.pipeline import Pipeline, PipelineStep
from moe.training.step.runners import BoundedStep, CudaGraphStep, EagerStep, KeepingStep


def build_runner(config: Config, decoder: Decoder, device: torch.device, pipeline: Pipeline | None) -> EagerStep:
    """`config` has no `auto` left, and `decoder` is on its device."""
    if not config.layout.sharded:
        return CudaGraphStep(device) if config.trainer.cuda_graph else EagerStep()
    parallel = config.parallel
    keeper = Keeper(decoder, parallel, DTYPES[config.trainer.precision]) if parallel.keeps_weights else None
    runner = PipelineStep(pipeline, keeper) if pipeline else KeepingStep(keeper) if keeper else EagerStep()
    if parallel.max_load is None or config.layout.ep == 1:
        return runner
    return BoundedStep(runner, decoder, parallel.max_load, device)
