"""A dense model as an MoE that computes the same function (arXiv 2410.07524), if wished with a part drawn anew."""

import contextlib
import zlib
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from moe.config.layer import RouterConfig, TopKConfig
from moe.config.limits import LIMITS
from moe.config.model import Architecture
from moe.errors import UserError, require
from moe.hub.equivalence import canonical
from moe.hub.families import write_config
from moe.model.weights import WeightSource

_ROUTER_STD = 0.02


@dataclass(frozen=True)
class Upcycling:
    experts: int
    k: int
    granularity: int  # the slices that the dense MLP's width is cut into; one copy of it is that many experts
    redraw: float  # the share of each expert's inner channels that is drawn anew
    seed: int

    def __post_init__(self) -> None:
        most, slices = LIMITS["moe.num_experts"], self.granularity
        require(0 < self.experts <= most, f"--experts {self.experts} must be from 1 to {most:,}.")
        require(0 < self.k <= self.experts, f"--k {self.k} must be from 1 to --experts {self.experts}.")
        require(
            slices > 0 and self.experts % slices == 0 and self.k % slices == 0,
            f"--granularity {slices} must divide --experts {self.experts} and --k {self.k}, so that a token takes "
            "whole copies of the dense MLP.",
        )
        require(0 <= self.redraw <= 1, f"--redraw {self.redraw} must be from 0 to 1.")
        require(0 <= self.seed < 2**63, f"--seed {self.seed} must be from 0 to 2^63 - 1.")

    def architecture(self, dense: Architecture) -> Architecture:
        require(not dense.model.moe_layers, "it has experts already. Name a dense model.")
        dense = canonical(dense)
        width, rest = divmod(dense.model.dense_size, self.granularity)
        require(
            not rest,
            f"--granularity {self.granularity} does not divide its MLP's width of {dense.model.dense_size}. "
            "Choose a divisor.",
        )
        sparse = replace(
            dense,
            model=replace(dense.model, dense_layers=0, dense_width=None, expert_width=width),
            moe=replace(dense.moe, num_experts=self.experts),
            router=RouterConfig(),
            topk=TopKConfig(k=self.k),
        )
        # Any weights that sum to 1 will do, and GLM's and DeepSeek's attention comes only with a sigmoid.
        for candidate in (sparse, replace(sparse, router=RouterConfig(score="sigmoid"))):
            with contextlib.suppress(UserError):
                write_config(candidate)
                return candidate
        return sparse  # which writing refuses, with the keys at fault


@dataclass(frozen=True)
class UpcycledWeights:
    dense: WeightSource
    architecture: Architecture  # of the MoE
    how: Upcycling
    dtype: torch.dtype

    def read(self, name: str, part: tuple[slice, ...]) -> Tensor:
        layer, _, inner = name.partition(".mlp.")
        match inner:
            case "":
                return self.dense.read(name, part)
            case "router.selection_bias":
                return torch.zeros(self.how.experts)[part]
            case "router.gate.weight":  # the slices of one copy share a row, and so are chosen together
                shape = self.how.experts // self.how.granularity, self.architecture.model.hidden
                return (self._normal(name, shape) * _ROUTER_STD).repeat_interleave(self.how.granularity, 0)[part]
            case "experts.gate_up_proj":
                return torch.cat([self._experts(layer, "gate_proj"), self._experts(layer, "up_proj")], 1)[part]
            case _:
                return self._experts(layer, "down_proj").mT[part]

    def _experts(self, layer: str, projection: str) -> Tensor:
        """[E, I, H], so that each inner channel is a row."""
        how, name = self.how, f"{layer}.mlp.{projection}.weight"
        matrix = self.dense.read(name, (slice(None), slice(None))).float()
        if projection == "down_proj":  # a copy's routing weight is spread over its slices, whose outputs must add up
            matrix = matrix.T * how.granularity
        experts = matrix.unflatten(0, (how.granularity, -1)).to(self.dtype).repeat(how.experts // how.granularity, 1, 1)
        width = experts.shape[1]
        if count := round(how.redraw * width):
            for index, expert in enumerate(experts):
                rows = torch.from_numpy(self._random(f"{layer} {index}").permutation(width)[:count])
                spread, mean = torch.std_mean(expert[rows].float())
                expert[rows] = (self._normal(f"{name} {index}", (count, expert.shape[1])) * spread + mean).to(
                    self.dtype
                )
        return experts

    def _random(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng((self.how.seed, zlib.crc32(purpose.encode())))

    def _normal(self, purpose: str, shape: tuple[int, int]) -> Tensor:
        return torch.from_numpy(self._random(purpose).standard_normal(shape, dtype=np.float32))
