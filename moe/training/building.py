"""The one order in which a model is built: on the meta device, transformed, divided, then initialised or loaded."""

import warnings
from dataclasses import replace

import torch

from moe.config.schema import Config
from moe.errors import UserError, require
from moe.kernels.policy import policy_for
from moe.model.decoder import Decoder
from moe.model.fp8.transform import use_fp8
from moe.model.initialization import initialize, initialize_adapters
from moe.model.lora.adapters import add_adapters, base_names
from moe.model.roles import described_parameters
from moe.model.stages import frozen_stages, pipeline_stages
from moe.model.weights import WeightSource, load_weights
from moe.parallel.context import divide_sequences
from moe.parallel.meshes import Meshes
from moe.parallel.sharding import shard_decoder
from moe.training.precision import MixedPrecision


def outline_decoder(config: Config, vocab_size: int) -> Decoder:
    """On the meta device, with every transform that changes which parameters it has or trains."""
    with torch.device("meta"):
        decoder = Decoder(config, vocab_size)
    if config.lora.rank is not None:
        add_adapters(decoder, config.lora)
        MixedPrecision(config).narrow(decoder, base_names(decoder, config.lora))
    if config.trainer.precision == "fp8":
        use_fp8(decoder, config.trainer.fp8_min_width, config.trainer.fp8_attention_projections)
    replace(policy_for(config.backend.name), flash=config.backend.attention == "flash").apply_to(decoder)
    described = list(described_parameters(decoder))
    for each in described:
        each.parameter.requires_grad_(each.role not in config.optim.freeze if each.factor else config.trains(each.role))
    for role in {*config.optim.freeze, *config.optim.lr_scale} - {each.role for each in described}:
        warnings.warn(f"This model has no {role}, so freezing or scaling that role does nothing.", stacklevel=1)
    require(
        any(parameter.requires_grad for parameter in decoder.parameters()),
        f"optim.freeze={config.optim.freeze} leaves nothing to train. Remove a role.",
    )
    if frozen := frozen_stages(config, decoder):
        raise UserError(
            f"parallel.pp={config.parallel.pp} needs something to train in the blocks of every stage, and blocks "
            f"{frozen[0].start} to {frozen[0].stop - 1} are all frozen. Make fewer stages with parallel.pp "
            "and parallel.pp_interleave, or move their bounds with parallel.pp_layers."
        )
    return decoder


def materialize(
    decoder: Decoder, config: Config, device: torch.device, meshes: Meshes | None, weights: WeightSource | None = None
) -> MixedPrecision:
    """Gives an outline its memory and its first weights."""
    precision = MixedPrecision(config)
    if meshes is not None and (ranks := meshes.groups.pipeline) is not None:
        decoder.keep(pipeline_stages(config, decoder)[ranks.rank() :: ranks.size()])
    if meshes is not None and meshes.groups.sequence is not None:
        divide_sequences(decoder, meshes.groups.sequence)
    if config.model.compile:
        for block in decoder.blocks():
            block.compile()  # in place, so that parameter names stay
    if meshes is not None:
        shard_decoder(decoder, meshes, config.parallel, precision.compute_dtype)
    decoder.to_empty(device=device)
    if weights is None:
        initialize(decoder, config.seed, config.model.init_std)
    else:
        load_weights(decoder, weights)
    initialize_adapters(decoder, config.seed)
    precision.attach(decoder)
    return precision
