"""Reading the config that a run stored, whichever release wrote it."""

from collections.abc import Iterator
from typing import Any

# Keys that a stored config may lack, with what its run did without them.
_IMPLIED: dict[str, Any] = {
    "plugins": [],
    "model.moe_every": 1,
    "model.dense": False,
    "model.mtp_depth": 0,
    "model.yarn_ramp": "rounded",
    "model.output_bias": False,
    "model.attention_sinks": False,
    "model.sliding_window": None,
    "model.sliding_layers": None,
    "model.attention_scale": None,
    "model.embedding_scale": 1.0,
    "model.residual_scale": 1.0,
    "model.logit_scale": 1.0,
    "model.tie_embeddings": False,
    "moe.shared_width": None,
    "moe.shared_gate": False,
    "moe.hash_layers": 0,
    "topk.selection": "topk",
    "balance.bias_rule": "sign",
    "balance.mtp_coeff": 0.3,
    "data.val_path": None,
    "data.format": "text",
    "data.document_mask": False,
    "data.long_chats": "drop",
    "data.chat_date": "2025-01-01",
    "data.new_stage": False,
    "optim.schedule": "cosine",
    "optim.cooldown_steps": None,
    "optim.freeze": [],
    "lora.rank": None,
    "lora.alpha": 32.0,
    "lora.roles": ["attention", "dense_mlp", "experts", "shared_experts"],
    "lora.unfreeze": [],
    "backend.attention": "sdpa",
    "parallel.keep_unsharded": "none",
    "parallel.max_load": None,
    "parallel.chunks": 1,
    "parallel.cp": 1,
    "parallel.pp": 1,
    "parallel.pp_interleave": 1,
    "parallel.pp_layers": None,
    "trainer.check_memory": True,
    "trainer.max_time": None,
    "trainer.keep_best": False,
    "trainer.checkpoint": "full",
    "trainer.grad_precision": "fp32",
    "trainer.fp8_min_width": 1024,
    "trainer.fp8_attention_projections": False,
    "trainer.cuda_graph": False,
}


def dotted_keys(config: dict[str, Any]) -> dict[str, Any]:
    """Every value by its key, as an override names it."""
    return _IMPLIED | dict(_flatten(config, ""))


def _flatten(config: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
