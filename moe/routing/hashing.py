"""Hash routing, as in DeepSeek-V4's first layers: a fixed table gives each token id its experts."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from moe.config.model import Architecture
from moe.errors import require


class HashTable(nn.Module):
    """It is stored with the weights, so a model keeps its table whatever a later release would deal."""

    expert_ids: Tensor  # [V, K] int64

    def __init__(self, vocab_size: int, num_experts: int, k: int, seed: int) -> None:
        super().__init__()
        self.num_experts, self.seed = num_experts, seed
        self.register_buffer("expert_ids", torch.empty(vocab_size, k, dtype=torch.int64))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Deals the experts to the ids in turn, from one shuffled deck after another.

        Among the first so many ids, no expert has two slots more than another. A tokenizer numbers its frequent tokens
        first, so those are spread too.
        """
        if self.expert_ids.is_meta:
            return
        slots, k = self.expert_ids.numel(), self.expert_ids.shape[1]
        # A deck is dealt again until it ends with a token, so that no token gets one expert from two decks.
        dealt = math.lcm(self.num_experts, k)
        decks = np.tile(np.arange(self.num_experts), (math.ceil(slots / dealt), 1))
        decks = np.tile(np.random.default_rng(self.seed).permuted(decks, axis=1), dealt // self.num_experts)
        self.expert_ids.copy_(torch.from_numpy(decks.ravel()[:slots]).view(-1, k))

    def forward(self, token_ids: Tensor) -> Tensor:
        """[...] -> [..., K]"""
        return self.expert_ids[token_ids]


def hash_tables(config: Architecture, vocab_size: int) -> dict[int, HashTable]:
    """By the index of their blocks. A dense baseline has none."""
    wanted, layers = config.moe.hash_layers, [each for each in config.model.moe_layers if each < config.model.layers]
    require(
        wanted <= len(layers) or not layers,
        f"moe.hash_layers={wanted} is more than the {len(layers)} MoE layers of this model. Lower it.",
    )
    return {layer: HashTable(vocab_size, config.moe.num_experts, config.topk.k, layer) for layer in layers[:wanted]}
