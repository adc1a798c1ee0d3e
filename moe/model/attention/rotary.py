"""Rotary positions, with YaRN's stretch for long contexts."""

import math

import torch
from torch import Tensor

from moe.config.model import ModelConfig


def rotary_table(config: ModelConfig, positions: Tensor) -> Tensor:
    """`positions` [B or 1, S] -> cosines and sines [2, B or 1, S, 1, rotated channels / 2] in fp32."""
    device = positions.device
    exponents = torch.arange(0, config.rotary_size, 2, device=device) / config.rotary_size
    frequencies, magnitude = 1 / config.rope_theta**exponents, 1.0
    if config.yarn_factor is not None:
        frequencies = frequencies.lerp(frequencies / config.yarn_factor, _ramp(config, frequencies).clamp(0, 1))
        magnitude = yarn_gain(config, 1.0)
        if config.yarn_mscale and config.yarn_mscale_all_dim:
            magnitude = yarn_gain(config, config.yarn_mscale) / yarn_gain(config, config.yarn_mscale_all_dim)
    angles = positions[..., None, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()]) * magnitude


def yarn_gain(config: ModelConfig, strength: float) -> float:
    """Makes up for the flatter attention of a longer context. Llama 3 leaves that to training."""
    return 1.0 if config.yarn_ramp == "llama3" else 1 + 0.1 * strength * math.log(config.yarn_factor or 1)


def _ramp(config: ModelConfig, frequencies: Tensor) -> Tensor:
    """Per pair of channels: 0 where it turns often within the original context, and stays; 1 where it is slowed."""
    if config.yarn_ramp == "llama3":  # linear in the turns, where YaRN is linear in the channel
        turns = frequencies * config.yarn_positions / (2 * math.pi)
        return (config.yarn_beta_fast - turns) / (config.yarn_beta_fast - config.yarn_beta_slow or 1e-3)

    def pair_that_turns(times: float) -> float:
        return config.rotary_size / 2 * math.log(config.yarn_positions / (2 * math.pi * times), config.rope_theta)

    first, last = pair_that_turns(config.yarn_beta_fast), pair_that_turns(config.yarn_beta_slow)
    if config.yarn_ramp == "rounded":
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, config.rotary_size - 1)
    return (torch.arange(len(frequencies), device=frequencies.device) - first) / (last - first or 1e-3)


def rotate(heads: Tensor, rotary: Tensor) -> Tensor:
    """Turns channel i of `heads` [B, S, heads, size] with channel i + half; the channels beyond stay."""
    cos, sin = rotary.to(heads.dtype)
    half = cos.shape[-1]
    first, second, rest = heads.split([half, half, heads.shape[-1] - 2 * half], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)
