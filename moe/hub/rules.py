"""How keys of a config.json stand for ours. Each rule goes both ways, and a family is a list of them."""

import json
import operator
from dataclasses import dataclass
from typing import Any, Protocol, get_args

from moe.config.layer import MoEConfig, RouterConfig, TopKConfig
from moe.config.limits import LIMITS
from moe.config.model import Architecture, ModelConfig
from moe.errors import require

Settings = dict[str, Any]
GROUPS: dict[str, Any] = {"model": ModelConfig, "moe": MoEConfig, "router": RouterConfig, "topk": TopKConfig}
_KINDS = {int: "a whole number", float: "a number", bool: "true or false", list: "a list", dict: "an object"}


class Rule(Protocol):
    def read(self, settings: Settings) -> Settings:
        """Our values, by dotted key."""

    def write(self, architecture: Architecture) -> Settings:
        """Their values."""


def checked(settings: Settings, key: str, kind: Any) -> Any:
    """The value of `key`, which has the type `kind`. A null flag is false, as in transformers."""
    value, kinds = settings[key], get_args(kind) or (kind,)
    if value is None and bool in kinds:
        return False
    if type(value) is int and float in kinds and abs(value) < 2**63:
        return float(value)
    require(type(value) in kinds, f"{key}={json.dumps(value)[:60]} must be {_KINDS[kinds[0]]}.")
    return value


def layer_count(settings: Settings) -> int:
    count, most = checked(settings, "num_hidden_layers", int), LIMITS["model.layers"]
    require(0 < count <= most, f"num_hidden_layers={count} must be from 1 to {most}.")
    return count


@dataclass(frozen=True)
class Key:
    """The same value under two names."""

    theirs: str
    ours: str
    also: str = ""  # another name that transformers takes for theirs

    def read(self, settings: Settings) -> Settings:
        group, name = self.ours.split(".")
        key = self.also if self.also in settings and self.theirs not in settings else self.theirs
        return {self.ours: checked(settings, key, GROUPS[group].__annotations__[name])}

    def write(self, architecture: Architecture) -> Settings:
        return {self.theirs: operator.attrgetter(self.ours)(architecture)}


@dataclass(frozen=True)
class Always:
    """What the family's code does, whatever its config says."""

    ours: str
    value: Any

    def read(self, settings: Settings) -> Settings:
        return {self.ours: self.value}

    def write(self, architecture: Architecture) -> Settings:
        return {}


@dataclass(frozen=True)
class Only:
    """A key of theirs with one value that we can compute."""

    theirs: str
    value: Any

    def read(self, settings: Settings) -> Settings:
        given = settings.get(self.theirs, self.value)
        require(given == self.value, f"{self.theirs}={str(given)[:60]} is not supported, only {self.value}.")
        return {}

    def write(self, architecture: Architecture) -> Settings:
        return {self.theirs: self.value}


class Dense:
    """No layer has experts, so their keys have the values that `canonical` gives them."""

    def read(self, settings: Settings) -> Settings:
        width = checked(settings, "intermediate_size", int)
        model = {"model.dense_layers": layer_count(settings), "model.dense_width": width, "model.expert_width": width}
        return model | {"moe.num_experts": 1, "topk.k": 1, "router.renormalize": False}

    def write(self, architecture: Architecture) -> Settings:
        return {"intermediate_size": architecture.model.dense_size}


class DenseWidth:
    """Of the layers without experts, in a family that may have some."""

    def read(self, settings: Settings) -> Settings:
        return Key("intermediate_size", "model.dense_width").read(settings) if settings.get("intermediate_size") else {}

    def write(self, architecture: Architecture) -> Settings:
        return {"intermediate_size": architecture.model.dense_width or architecture.model.expert_width}


def sparse_layers(sparse: list[int], layers: int, said: str) -> Settings:
    """Our keys for a model whose MoE layers are `sparse`. `said` is how its config puts that."""
    first = min(sparse, default=layers)
    patterns = {
        every: [each for each in range(first, layers) if (each + 1) % every == 0] for every in range(1, first + 2)
    }
    every = next((every for every, pattern in patterns.items() if pattern == sparse), None)
    require(every, f"{said} is not supported, only dense layers first and then an MoE layer at even steps.")
    return {"model.dense_layers": first, "model.moe_every": every}


class SparseStep:
    """Qwen's way to say which layers have experts."""

    def read(self, settings: Settings) -> Settings:
        step, dense = checked(settings, "decoder_sparse_step", int), checked(settings, "mlp_only_layers", list | None)
        require(step > 0, f"decoder_sparse_step={step} must be above 0.")
        layers = layer_count(settings)
        sparse = [each for each in range(layers) if each not in (dense or ()) and (each + 1) % step == 0]
        return sparse_layers(sparse, layers, f"mlp_only_layers={dense}")

    def write(self, architecture: Architecture) -> Settings:
        model = architecture.model
        return {"decoder_sparse_step": model.moe_every, "mlp_only_layers": list(range(model.dense_layers))}


BACKBONE: tuple[Rule, ...] = (
    Key("vocab_size", "model.vocab_size"),
    Key("hidden_size", "model.hidden"),
    Key("num_hidden_layers", "model.layers"),
    Key("num_attention_heads", "model.heads"),
    Key("num_key_value_heads", "model.kv_heads"),
    Key("max_position_embeddings", "model.max_positions"),
    Key("rms_norm_eps", "model.norm_eps"),
    Key("tie_word_embeddings", "model.tie_embeddings"),
    Only("hidden_act", "silu"),
)
TOP_K = Key("num_experts_per_tok", "topk.k")
# The MoE layer of DeepSeek-V3, which the GLM families share.
SIGMOID_EXPERTS: tuple[Rule, ...] = (
    TOP_K,
    Key("n_routed_experts", "moe.num_experts", also="num_local_experts"),
    Key("moe_intermediate_size", "model.expert_width"),
    Key("n_shared_experts", "moe.num_shared"),
    Key("n_group", "topk.groups"),
    Key("topk_group", "topk.keep_groups"),
    Key("norm_topk_prob", "router.renormalize"),
    Key("routed_scaling_factor", "router.scale"),
    Always("router.score", "sigmoid"),
    Only("scoring_func", "sigmoid"),
    Only("moe_layer_freq", 1),
    DenseWidth(),
)
QWEN_EXPERTS: tuple[Rule, ...] = (
    TOP_K,
    Key("num_experts", "moe.num_experts", also="num_local_experts"),
    Key("moe_intermediate_size", "model.expert_width"),
    Key("norm_topk_prob", "router.renormalize"),
    SparseStep(),
    DenseWidth(),
)
