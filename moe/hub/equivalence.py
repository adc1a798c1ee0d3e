"""Whether two architectures compute the same function from the same weights."""

import math
from dataclasses import asdict, replace
from typing import Any

from moe.config.layer import DEFAULT_LIMITS, MoEConfig, RouterConfig, TopKConfig
from moe.config.model import Architecture, ModelConfig
from moe.errors import require
from moe.hub.rules import GROUPS, sparse_layers

_SCALING = ("yarn_positions", "yarn_beta_fast", "yarn_beta_slow", "yarn_ramp")
_GAINS = ("yarn_mscale", "yarn_mscale_all_dim")
_ZERO_WILL_DO = ("model.qkv_bias", "model.output_bias", "moe.linear_bias", "router.logit_bias")


def canonical(architecture: Architecture) -> Architecture:
    """One spelling for each function, without what only training uses."""
    plain = architecture.for_inference()
    plain = replace(plain, model=_attention(plain.model))
    return _with_experts(plain) if plain.model.moe_layers else _without_experts(plain)


def differences(ours: Architecture, theirs: Architecture) -> dict[str, str]:
    """Each key of `ours` that `theirs` cannot stand for, with the words for it. Both are canonical."""
    wanted, possible = (
        {f"{group}.{name}": value for group in GROUPS for name, value in asdict(getattr(each, group)).items()}
        for each in (ours, theirs)
    )
    return {
        key: f"{key}={value} (it has {possible[key]})"
        for key, value in wanted.items()
        if not _same(value, possible[key]) and not (key in _ZERO_WILL_DO and possible[key])
    }


def _same(first: Any, second: Any) -> bool:
    both_floats = isinstance(first, float) and isinstance(second, float)
    return math.isclose(first, second, rel_tol=1e-12) if both_floats else first == second  # Granite stores an inverse


def _attention(model: ModelConfig) -> ModelConfig:
    unused = ("init_std", "rotary_fraction", *(_SCALING if model.yarn_factor is None else ()))
    unused += _GAINS if model.yarn_factor is None or model.yarn_ramp == "llama3" else ()
    sliding = [layer for layer in range(model.layers) if model.window(layer)]
    return replace(
        model,
        kv_heads=model.num_kv_heads,
        head_dim=model.head_size,
        rotary_dim=model.rotary_size,
        value_dim=(model.value_dim or model.head_size) if model.kv_rank else None,
        attention_scale=None if _same(model.attention_scale, model.head_size**-0.5) else model.attention_scale,
        sliding_window=model.sliding_window if sliding else None,
        sliding_layers=sliding if 0 < len(sliding) < model.layers else None,
        **{name: getattr(ModelConfig, name) for name in unused},
    )


def _with_experts(plain: Architecture) -> Architecture:
    model, moe, router, topk = plain.model, plain.moe, plain.router, plain.topk
    first, every = sparse_layers(model.moe_layers, model.layers, f"model.moe_every={model.moe_every}").values()
    shared = moe.shared_size(model.expert_width)
    count, odd = divmod(shared, model.expert_width)
    return replace(
        plain,
        model=replace(model, dense_layers=first, moe_every=every, dense_width=model.dense_size if first else None),
        moe=replace(moe, num_shared=0 if odd else count, shared_width=shared if odd else None, **_activation(moe)),
        router=replace(
            router,
            score="softmax" if router.score == "topk_softmax" else router.score,
            renormalize=router.weights_sum_to_one,
        ),
        topk=topk if topk.limits_groups else replace(topk, groups=1, keep_groups=1, group_score_top=2),
    )


def _without_experts(plain: Architecture) -> Architecture:
    model = plain.model
    width, *others = sorted({plain.mlp_width(layer) for layer in range(model.layers)})
    require(
        not others,
        f"with model.dense=true its MLPs have the widths {[width, *others]}, and transformers' dense models have one. "
        "Train with model.dense_layers=0, or with a model.dense_width that equals the others.",
    )
    return replace(
        plain,
        model=replace(
            model, dense=False, dense_layers=model.layers, moe_every=1, dense_width=width, expert_width=width
        ),
        moe=MoEConfig(num_experts=1, **_activation(plain.moe)),
        router=RouterConfig(renormalize=False),
        topk=TopKConfig(k=1),
    )


def _activation(moe: MoEConfig) -> dict[str, Any]:
    return {
        "activation": moe.activation,
        "activation_limit": moe.activation_limit or DEFAULT_LIMITS.get(moe.activation),
    }
