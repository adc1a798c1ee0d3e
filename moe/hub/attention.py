"""The rules for attention and rotary positions that several families share."""

from collections.abc import Callable
from dataclasses import dataclass

from moe.config.model import Architecture
from moe.errors import require
from moe.hub.rules import Key, Only, Rule, Settings, checked, layer_count

_YARN = {name: f"yarn_{name}" for name in ("factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim")}
_LLAMA3 = {"factor": "yarn_factor", "high_freq_factor": "yarn_beta_fast", "low_freq_factor": "yarn_beta_slow"}
_POSITIONS = "original_max_position_embeddings"
_FULL, _SLIDING = "full_attention", "sliding_attention"

HEAD_DIM = Key("head_dim", "model.head_dim")


class AttentionBias:
    """One flag for all four projections. A model with a bias on some of them is written with zeros for the others."""

    def read(self, settings: Settings) -> Settings:
        return dict.fromkeys(("model.qkv_bias", "model.output_bias"), checked(settings, "attention_bias", bool))

    def write(self, architecture: Architecture) -> Settings:
        return {"attention_bias": architecture.model.qkv_bias or architecture.model.output_bias}


@dataclass(frozen=True)
class Rotary:
    partial: bool = False  # whether the family can turn only a part of each head
    default_scaling: Settings | None = None  # what transformers takes if the config names none

    def read(self, settings: Settings) -> Settings:
        named = next((key for key in ("rope_scaling", "rope_parameters") if settings.get(key)), None)
        rope = checked(settings, named, dict) if named else self.default_scaling or {}
        # Inside the object a key wins over the same key beside it, but for the original length.
        rope = {"partial_rotary_factor": 1.0} | settings | {_POSITIONS: settings["max_position_embeddings"]} | rope
        rope |= {_POSITIONS: settings[_POSITIONS]} if _POSITIONS in settings else {}
        fraction = checked(rope, "partial_rotary_factor", float)
        require(self.partial or fraction == 1, f"partial_rotary_factor={fraction} is not supported, only 1.")
        ours = {"rope_theta": checked(rope, "rope_theta", float), "rotary_fraction": fraction} | _read_scaling(rope)
        return {f"model.{name}": value for name, value in ours.items()}

    def write(self, architecture: Architecture) -> Settings:
        model = architecture.model
        stored: Settings = {"rope_theta": model.rope_theta}
        if self.partial:
            stored["partial_rotary_factor"] = model.rotary_size / model.head_size
        if model.yarn_factor is None:
            return stored | ({"rope_scaling": {"rope_type": "default"}} if self.default_scaling else {})
        kind, names = ("llama3", _LLAMA3) if model.yarn_ramp == "llama3" else ("yarn", _YARN)
        scaling = {theirs: getattr(model, ours) for theirs, ours in names.items() if getattr(model, ours)}
        scaling |= {"truncate": False} if model.yarn_ramp == "exact" else {}
        return stored | {"rope_scaling": {"rope_type": kind, _POSITIONS: model.yarn_positions, **scaling}}


def _read_scaling(rope: Settings) -> Settings:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return {}
    require(kind in ("yarn", "llama3"), f"the rotary scaling {str(kind)[:60]} is not supported, only yarn and llama3.")
    Only("attention_factor", None).read(rope)
    ours = {"yarn_positions": checked(rope, _POSITIONS, int), "yarn_factor": checked(rope, "factor", float)}
    if kind == "llama3":
        return ours | {"yarn_ramp": kind} | {name: checked(rope, theirs, float) for theirs, name in _LLAMA3.items()}
    ours["yarn_ramp"] = "rounded" if rope.get("truncate", True) else "exact"
    return ours | {name: checked(rope, theirs, float) for theirs, name in _YARN.items() if rope.get(theirs)}


@dataclass(frozen=True)
class Window:
    """Sliding attention."""

    switch: bool = False  # whether the family has use_sliding_window
    # Whether a layer slides when `layer_types` is left out. None for a family without that key, in which all do.
    by_default: Callable[[Settings, int], bool] | None = None

    def read(self, settings: Settings) -> Settings:
        is_on = not self.switch or checked(settings, "use_sliding_window", bool)
        window = checked(settings, "sliding_window", int | None) if is_on else None
        if window is None or self.by_default is None:
            return {"model.sliding_window": window}
        layers = range(layer_count(settings))
        kinds = settings.get("layer_types") or [_SLIDING if self.by_default(settings, i) else _FULL for i in layers]
        require(
            isinstance(kinds, list) and len(kinds) == len(layers) and all(kind in (_FULL, _SLIDING) for kind in kinds),
            f"layer_types must have {_FULL} or {_SLIDING} for each of the {len(layers)} layers.",
        )
        sliding = [layer for layer in layers if kinds[layer] == _SLIDING]
        return {"model.sliding_window": window, "model.sliding_layers": sliding} if sliding else {}

    def write(self, architecture: Architecture) -> Settings:
        model = architecture.model
        stored: Settings = {"use_sliding_window": bool(model.sliding_window)} if self.switch else {}
        if model.sliding_window:
            stored["sliding_window"] = model.sliding_window
        if self.by_default is not None:
            stored["layer_types"] = [_SLIDING if model.window(layer) else _FULL for layer in range(model.layers)]
        return stored


QWEN_WINDOW = Window(switch=True, by_default=lambda given, layer: layer >= checked(given, "max_window_layers", int))


class _LatentHeads:
    def read(self, settings: Settings) -> Settings:
        plain, turning = (checked(settings, key, int) for key in ("qk_nope_head_dim", "qk_rope_head_dim"))
        rank = checked(settings, "kv_lora_rank", int)
        return {"model.head_dim": plain + turning, "model.rotary_dim": turning, "model.kv_rank": rank}

    def write(self, architecture: Architecture) -> Settings:
        model = architecture.model
        sizes = {"qk_nope_head_dim": model.head_size - model.rotary_size, "qk_rope_head_dim": model.rotary_size}
        return sizes | {"kv_lora_rank": model.kv_rank}


LATENT_ATTENTION: tuple[Rule, ...] = (
    _LatentHeads(),
    Key("q_lora_rank", "model.q_rank"),
    Key("v_head_dim", "model.value_dim"),
    Key("rope_interleave", "model.rotary_interleaved"),
    Only("attention_bias", False),
    Rotary(),
)
