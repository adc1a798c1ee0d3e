"""What describes the backbone. conf/config.yaml explains each key."""

from dataclasses import dataclass, replace

from moe.config.layer import BackendConfig, MoEConfig, RouterConfig, TopKConfig
from moe.config.limits import require_within_limits
from moe.errors import require, require_choice, require_non_negative, require_positive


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
    rotary_dim: int | None = None
    rope_theta: float = 10000.0
    max_positions: int | None = None
    yarn_factor: float | None = None
    yarn_positions: int = 4096
    yarn_beta_fast: float = 32.0
    yarn_beta_slow: float = 1.0
    yarn_mscale: float = 0.0
    yarn_mscale_all_dim: float = 0.0
    kv_rank: int | None = None
    q_rank: int | None = None
    value_dim: int | None = None
    rotary_interleaved: bool = False
    qk_norm: str = "none"
    qkv_bias: bool = False
    norm_eps: float = 1e-5
    init_std: float = 0.02
    recompute: bool = False
    compile: bool = False

    def __post_init__(self) -> None:
        require_within_limits("model", self)
        require_positive("model", self, "vocab_size", "hidden", "layers", "expert_width", "dense_width", "heads")
        require_positive("model", self, "kv_heads", "head_dim", "rotary_fraction", "rope_theta", "norm_eps", "init_std")
        require_non_negative("model", self, "dense_layers", "yarn_mscale", "yarn_mscale_all_dim")
        require_positive("model", self, "rotary_dim", "max_positions", "kv_rank", "q_rank", "value_dim")
        require_positive("model", self, "yarn_positions", "yarn_beta_fast", "yarn_beta_slow")
        if self.yarn_factor is not None:
            require(self.yarn_factor >= 1, f"model.yarn_factor={self.yarn_factor} is below 1.")
            require(
                self.rope_theta > 1,  # YaRN divides by its logarithm
                f"model.rope_theta={self.rope_theta} must be above 1 with model.yarn_factor={self.yarn_factor}. "
                "10000 is usual.",
            )
        if self.kv_rank is None:
            require(
                not (self.q_rank or self.value_dim or self.rotary_interleaved),
                "model.q_rank, model.value_dim and model.rotary_interleaved need model.kv_rank: latent attention.",
            )
        else:
            require(
                self.qk_norm == "none" and not self.qkv_bias and self.num_kv_heads == self.heads,
                f"model.kv_rank={self.kv_rank} needs model.qk_norm=none, model.qkv_bias=false and model.kv_heads=null.",
            )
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
            f"model.rotary_fraction={self.rotary_fraction} with model.rotary_dim={self.rotary_dim} rotates "
            f"{self.rotary_size} channels of a head of {self.head_size}. Make that an even number within the head.",
        )

    @property
    def num_kv_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden // self.heads

    @property
    def rotary_size(self) -> int:
        return self.rotary_dim or int(self.head_size * self.rotary_fraction)

    @property
    def moe_layers(self) -> range:
        return range(self.dense_layers, self.layers)

    @property
    def dense_size(self) -> int:
        return self.dense_width or 3 * self.hidden


@dataclass(kw_only=True)
class Architecture:
    """All that a decoder is built from."""

    model: ModelConfig
    moe: MoEConfig
    router: RouterConfig
    topk: TopKConfig
    backend: BackendConfig

    def for_inference(self) -> "Architecture":
        """Without a capacity limit, under which a token's output would depend on the rest of its batch."""
        return Architecture(
            model=replace(self.model, recompute=False, compile=False),
            moe=replace(self.moe, capacity_factor=None, drop_by="score", pad_to_capacity=False),
            router=self.router,
            topk=self.topk,
            backend=self.backend,
        )
