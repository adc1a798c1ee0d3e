"""What describes the backbone. conf/config.yaml explains each key."""

from dataclasses import dataclass

from moe.config.errors import require, require_choice, require_non_negative, require_positive


@dataclass(kw_only=True)
class ModelConfig:
    vocab_size: int | None = None
    hidden: int
    layers: int
    expert_width: int
    dense_layers: int = 0
    dense_width: int | None = None
    heads: int
    kv_heads: int | None = None
    head_dim: int | None = None
    rotary_fraction: float = 1.0
    rope_theta: float = 10000.0
    qk_norm: str = "none"
    qkv_bias: bool = False
    norm_eps: float = 1e-5
    init_std: float = 0.02
    recompute: bool = False
    compile: bool = False

    def __post_init__(self) -> None:
        require_positive("model", self, "vocab_size", "hidden", "layers", "expert_width", "dense_width", "heads")
        require_positive("model", self, "kv_heads", "head_dim", "rotary_fraction", "rope_theta", "norm_eps", "init_std")
        require_non_negative("model", self, "dense_layers")
        require_choice("model.qk_norm", self.qk_norm, ("none", "head", "projection"))
        require(
            self.dense_layers < self.layers,
            f"model.dense_layers={self.dense_layers} leaves no MoE layer among model.layers={self.layers}. "
            "Lower model.dense_layers.",
        )
        require(
            self.head_dim or self.hidden % self.heads == 0,
            f"model.heads={self.heads} does not divide model.hidden={self.hidden}. Change one, or set model.head_dim.",
        )
        require(
            self.heads % self.num_kv_heads == 0,
            f"model.kv_heads={self.kv_heads} does not divide model.heads={self.heads}. Choose a divisor.",
        )
        require(
            2 <= self.rotary_size <= self.head_size and self.rotary_size % 2 == 0,
            f"model.rotary_fraction={self.rotary_fraction} of a head of {self.head_size} is {self.rotary_size} "
            "channels, but must be an even number within the head. Change it, or model.head_dim.",
        )

    @property
    def num_kv_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden // self.heads

    @property
    def rotary_size(self) -> int:
        return int(self.head_size * self.rotary_fraction)
