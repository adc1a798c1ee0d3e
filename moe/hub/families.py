"""Each family's config.json, to our `Architecture` and back."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from moe.config.layer import BackendConfig, MoEConfig, RouterConfig, TopKConfig
from moe.config.model import Architecture, ModelConfig
from moe.errors import UserError, require


@dataclass(frozen=True)
class Family:
    model_class: str
    preset: str  # our `moe=` of the same family
    experts_key: str
    width_key: str
    qk_norm: str
    # What transformers takes for a key that config.json leaves out. These are also the optional keys that it has.
    defaults: dict[str, Any]

    @property
    def has_selection_bias(self) -> bool:
        return "n_group" in self.defaults


_SIGMOID = {"n_shared_experts": 1, "norm_topk_prob": True, "num_experts_per_tok": 8}
FAMILIES = {
    "glm4_moe": Family(
        *("Glm4MoeForCausalLM", "glm45", "n_routed_experts", "moe_intermediate_size", "none"),
        defaults=_SIGMOID
        | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0, "first_k_dense_replace": 1}
        | {"rms_norm_eps": 1e-5, "rope_theta": 1e4, "num_key_value_heads": 8, "partial_rotary_factor": 0.5}
        | {"use_qk_norm": False, "attention_bias": False},
    ),
    "deepseek_v3": Family(
        *("DeepseekV3ForCausalLM", "deepseek_v3", "n_routed_experts", "moe_intermediate_size", "none"),
        defaults=_SIGMOID
        | {"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5, "first_k_dense_replace": 3}
        | {"rms_norm_eps": 1e-6, "rope_theta": 1e4, "num_key_value_heads": 128, "rope_interleave": True}
        | {
            "q_lora_rank": 1536,
            "kv_lora_rank": 512,
            "qk_rope_head_dim": 64,
            "qk_nope_head_dim": 128,
            "v_head_dim": 128,
        },
    ),
    "qwen3_moe": Family(
        *("Qwen3MoeForCausalLM", "qwen3", "num_experts", "moe_intermediate_size", "head"),
        defaults={"num_experts_per_tok": 8, "norm_topk_prob": False, "mlp_only_layers": []}
        | {"rms_norm_eps": 1e-6, "rope_theta": 1e4, "num_key_value_heads": 4},
    ),
    "mixtral": Family(
        *("MixtralForCausalLM", "mixtral", "num_local_experts", "intermediate_size", "none"),
        defaults={"num_experts_per_tok": 2, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_key_value_heads": 8},
    ),
    "olmoe": Family(
        *("OlmoeForCausalLM", "olmoe", "num_experts", "intermediate_size", "projection"),
        defaults={"num_experts_per_tok": 8, "norm_topk_prob": False}
        | {"rms_norm_eps": 1e-5, "rope_theta": 1e4, "num_key_value_heads": None},
    ),
}
_YARN = {"beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow", "mscale": "yarn_mscale"}
_YARN |= {"mscale_all_dim": "yarn_mscale_all_dim", "factor": "yarn_factor"}


def read_config(stored: dict[str, Any]) -> Architecture:
    """Refuses whatever would compute another function here than in transformers."""
    model_type = stored.get("model_type")
    require(model_type in FAMILIES, f"model_type={model_type} is unknown. We read: {', '.join(FAMILIES)}.")
    require(
        not stored.get("quantization_config"),
        "it is quantised (quantization_config). Use a bf16, fp16 or fp32 copy of the model.",
    )
    family = FAMILIES[stored["model_type"]]
    settings = family.defaults | stored
    _refuse_unsupported(settings, family)
    own = {key: settings[key] for key in family.defaults}  # transformers ignores other families' keys
    try:
        experts = settings.get(family.experts_key) or settings.get("num_local_experts") or settings["num_experts"]
        model = _read_model(settings, own, family)
    except KeyError as error:
        raise UserError(f"it lacks the key {error}.") from None
    return Architecture(
        model=model,
        moe=MoEConfig(num_experts=experts, num_shared=own.get("n_shared_experts") or 0),
        router=RouterConfig(
            score="sigmoid" if family.has_selection_bias else "softmax",
            renormalize=bool(own.get("norm_topk_prob", True)),
            scale=own.get("routed_scaling_factor", 1.0),
        ),
        topk=TopKConfig(
            k=own["num_experts_per_tok"], groups=own.get("n_group") or 1, keep_groups=own.get("topk_group") or 1
        ),
        backend=BackendConfig(name="auto"),
    )


def _refuse_unsupported(settings: dict[str, Any], family: Family) -> None:
    needed = {"hidden_act": "silu", "tie_word_embeddings": False, "clip_qkv": None, "decoder_sparse_step": 1}
    needed |= {"scoring_func": "sigmoid", "moe_layer_freq": 1} if family.has_selection_bias else {}
    needed |= {} if "attention_bias" in family.defaults else {"attention_bias": False}  # theirs is on o_proj too
    needed |= {"sliding_window": None} if settings.get("use_sliding_window", family.preset != "qwen3") else {}
    dense = settings.get("mlp_only_layers") or []
    needed |= {"mlp_only_layers": list(range(len(dense)))} if dense else {}
    for key, value in needed.items():
        require(settings.get(key, value) == value, f"{key}={settings.get(key)} is not supported, only {value}.")


def _read_model(settings: dict[str, Any], own: dict[str, Any], family: Family) -> ModelConfig:
    rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    hidden, heads = settings["hidden_size"], settings["num_attention_heads"]
    dense_layers = own.get("first_k_dense_replace") or len(own.get("mlp_only_layers") or [])
    attention: dict[str, Any] = {"head_dim": settings.get("head_dim") or hidden // heads}
    if "partial_rotary_factor" in own:
        attention["rotary_fraction"] = rope.get("partial_rotary_factor", own["partial_rotary_factor"])
    if "kv_lora_rank" in own:
        attention = {
            "head_dim": own["qk_nope_head_dim"] + own["qk_rope_head_dim"],
            "rotary_dim": own["qk_rope_head_dim"],
            "rotary_interleaved": bool(own["rope_interleave"]),
            "q_rank": own["q_lora_rank"],
            "kv_rank": own["kv_lora_rank"],
            "value_dim": own["v_head_dim"],
        }
    return ModelConfig(
        vocab_size=settings["vocab_size"],
        hidden=hidden,
        layers=settings["num_hidden_layers"],
        expert_width=settings[family.width_key],
        dense_layers=dense_layers,
        dense_width=settings["intermediate_size"] if dense_layers else None,
        heads=heads,
        kv_heads=own["num_key_value_heads"],
        rope_theta=rope.get("rope_theta", own["rope_theta"]),
        max_positions=settings.get("max_position_embeddings"),
        qk_norm="head" if own.get("use_qk_norm") else family.qk_norm,
        qkv_bias=own.get("attention_bias", False),
        norm_eps=own["rms_norm_eps"],
        **attention,
        **_read_yarn(rope, settings),
    )


def _read_yarn(rope: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return {}
    require(
        kind == "yarn" and rope.get("factor") and rope.get("attention_factor") is None and rope.get("truncate", True),
        f"the rotary scaling {rope} is not supported, only plain YaRN.",
    )
    positions = rope.get("original_max_position_embeddings") or settings["max_position_embeddings"]
    return {"yarn_positions": positions} | {ours: rope[theirs] for theirs, ours in _YARN.items() if rope.get(theirs)}


def write_config(architecture: Architecture) -> dict[str, Any]:
    """For the family that is nearest, if that computes the very same function: read back, it must equal ours."""
    ours = _normalized(architecture)
    model, by_norm = ours.model, {"none": "mixtral", "head": "qwen3_moe", "projection": "olmoe"}
    model_type = "deepseek_v3" if model.kv_rank else "glm4_moe" if ours.router.score == "sigmoid" else None
    stored = _write(ours, model_type or by_norm[model.qk_norm])
    wanted, possible = asdict(ours), asdict(_normalized(read_config(stored)))
    differences = [
        f"{group}.{key}={value} (it has {possible[group][key]})"
        for group in ("router", "topk", "moe", "model")
        for key, value in wanted[group].items()
        if value != possible[group][key]
    ]
    require(
        not differences,
        "\n  ".join([f"transformers' nearest architecture, {stored['model_type']}, cannot express:", *differences]),
    )
    return stored


def _write(architecture: Architecture, model_type: str) -> dict[str, Any]:
    family, model, topk = FAMILIES[model_type], architecture.model, architecture.topk
    optional = {
        "num_experts_per_tok": topk.k,
        "n_group": topk.groups,
        "topk_group": topk.keep_groups,
        "norm_topk_prob": architecture.router.renormalize,
        "routed_scaling_factor": architecture.router.scale,
        "n_shared_experts": architecture.moe.num_shared,
        "first_k_dense_replace": model.dense_layers,
        "mlp_only_layers": list(range(model.dense_layers)),
        "rms_norm_eps": model.norm_eps,
        "rope_theta": model.rope_theta,
        "num_key_value_heads": model.num_kv_heads,
        "partial_rotary_factor": model.rotary_size / model.head_size,
        "use_qk_norm": model.qk_norm == "head",
        "attention_bias": model.qkv_bias,
        "rope_interleave": model.rotary_interleaved,
        "q_lora_rank": model.q_rank,
        "kv_lora_rank": model.kv_rank,
        "qk_rope_head_dim": model.rotary_size,
        "qk_nope_head_dim": model.head_size - model.rotary_size,
        "v_head_dim": model.value_dim,
    }
    stored = {
        "architectures": [family.model_class],
        "model_type": model_type,
        "vocab_size": model.vocab_size,
        "hidden_size": model.hidden,
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.heads,
        "max_position_embeddings": model.max_positions,
        "hidden_act": "silu",
        "tie_word_embeddings": False,
        "intermediate_size": model.dense_width or model.expert_width,
        family.width_key: model.expert_width,
        family.experts_key: architecture.moe.num_experts,
        **{key: optional[key] for key in family.defaults},
    }
    if family.has_selection_bias:
        stored["num_nextn_predict_layers"] = 0
    # Latent attention derives its own, and OLMoE sizes its query norm as if there were none.
    if model_type not in ("deepseek_v3", "olmoe"):
        stored["head_dim"] = model.head_size
    if model.yarn_factor is not None:
        yarn = {theirs: getattr(model, ours) for theirs, ours in _YARN.items() if getattr(model, ours)}
        stored["rope_scaling"] = {"rope_type": "yarn", "original_max_position_embeddings": model.yarn_positions, **yarn}
    return stored


def _normalized(architecture: Architecture) -> Architecture:
    """One spelling for each function, without what only training uses."""
    plain = architecture.for_inference()
    model, router, topk = plain.model, plain.router, plain.topk
    unused = {name: getattr(ModelConfig, name) for name in ("init_std", "rotary_fraction")}
    if model.yarn_factor is None:
        unused |= {name: getattr(ModelConfig, name) for name in ("yarn_positions", *_YARN.values())}
    return replace(
        plain,
        model=replace(
            model,
            kv_heads=model.num_kv_heads,
            head_dim=model.head_size,
            rotary_dim=model.rotary_size,
            value_dim=(model.value_dim or model.head_size) if model.kv_rank else None,
            dense_width=model.dense_size if model.dense_layers else None,
            **unused,
        ),
        router=replace(
            router,
            score="softmax" if router.score == "topk_softmax" else router.score,
            renormalize=router.weights_sum_to_one,
        ),
        topk=topk if topk.limits_groups else TopKConfig(k=topk.k, selection=topk.selection),
    )
