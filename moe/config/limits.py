"""The largest values that a config may have. docs/keys.md lists them.

They are far beyond any published model. Past them, even estimating a run's memory would hang or overflow.
"""

from dataclasses import fields
from typing import Any

from moe.errors import require

MOST_JOBS = 1000  # of one sweep; Hydra composes them all before it starts the first
MOST_SOURCES = 1000  # of data.mix

LIMITS = {
    key: limit
    for limit, keys in {
        1: "model.rotary_fraction",
        16: "model.mtp_depth parallel.chunks",
        100: "optim.newton_schulz_steps",
        256: "trainer.devices",
        1024: "model.layers moe.num_shared",
        4096: "lora.rank model.heads",
        2**16: "model.head_dim model.value_dim model.kv_rank model.q_rank moe.num_experts trainer.num_nodes",
        2**18: "model.hidden model.expert_width",
        2**20: "model.dense_width moe.shared_width moe.capacity_factor model.yarn_factor",
        2**24: "model.vocab_size data.seq_len data.global_batch",
        2**31: "model.max_positions model.yarn_positions model.sliding_window",
        10**15: "trainer.max_steps optim.warmup_steps optim.decay_steps optim.cooldown_steps",
    }.items()
    for key in keys.split()
}


def require_within_limits(group: str, config: Any) -> None:
    for field in fields(config):
        key, value = f"{group}.{field.name}", getattr(config, field.name)
        if key in LIMITS and value is not None:
            require(not value > LIMITS[key], f"{key}={value} is above the limit of {LIMITS[key]:,}. Lower it.")
