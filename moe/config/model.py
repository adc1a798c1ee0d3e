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
    moe_every: int = 1
    dense: bool = False
    mtp_depth: int = 0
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
    yarn_ramp: str = "rounded"
    kv_rank: int | None = None
    q_rank: int | None = None
    value_dim: int | None = None
    rotary_interleaved: bool = False
    qk_norm: str = "none"
    qkv_bias: bool = False
    output_bias: bool = False
    attention_sinks: bool = False
    sliding_window: int | None = None
    sliding_layers: list[int] | None = None
    attention_scale: float | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    tie_embeddings: bool = False
    norm_eps: float = 1e-5
    init_std: float = 0.02
    recompute: bool | str = False
    compile: bool = False

    def __post_init__(self) -> None:
        require_within_limits("model", self)
        require_positive("model", self, "vocab_size", "hidden", "layers", "expert_width", "dense_width", "heads")
        require_positive("model", self, "kv_heads", "head_dim", "rotary_fraction", "rope_theta", "norm_eps", "init_std")
        require_non_negative("model", self, "dense_layers", "mtp_depth", "yarn_mscale", "yarn_mscale_all_dim")
        require_positive("model", self, "rotary_dim", "max_positions", "kv_rank", "q_rank", "value_dim")
        require_positive("model", self, "yarn_positions", "yarn_beta_fast", "yarn_beta_slow", "moe_every")
        require_positive("model", self, "attention_scale", "embedding_scale", "residual_scale", "logit_scale")
        require_positive("model", self, "sliding_window")
        require(
            isinstance(self.recompute, bool) or self.recompute in ("attention", "mlp"),
            f"model.recompute={self.recompute} must be false, attention, mlp or true.",
        )
        self._check_layers()
        self._check_attention()
        self._check_rotary()

    def _check_layers(self) -> None:
        require(
            self.dense_layers <= self.layers,
            f"model.dense_layers={self.dense_layers} is more than model.layers={self.layers}. "
            "Lower model.dense_layers.",
        )
        require(
            self.moe_every == 1 or any(map(self.is_moe_position, range(self.layers))),
            f"model.moe_every={self.moe_every} leaves no MoE layer among model.layers={self.layers} with "
            f"model.dense_layers={self.dense_layers}. Lower it, or ask for a dense model with model.dense=true.",
        )
        if self.sliding_layers is not None:
            require(self.sliding_window, "model.sliding_layers needs model.sliding_window. Set that, or remove it.")
            require(
                all(0 <= layer < self.layers for layer in self.sliding_layers),
                f"model.sliding_layers={self.sliding_layers} must be from 0 to {self.layers - 1}.",
            )

    def _check_attention(self) -> None:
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
            require(
                not (self.output_bias or self.attention_sinks or self.sliding_window),
                f"model.kv_rank={self.kv_rank} is latent attention, which does not support model.output_bias, "
                "model.attention_sinks or model.sliding_window. Remove them, or set model.kv_rank=null.",
            )
        require_choice("model.qk_norm", self.qk_norm, ("none", "head", "projection"))
        require(
            self.head_dim or self.hidden % self.heads == 0,
            f"model.heads={self.heads} does not divide model.hidden={self.hidden}. Change one, or set model.head_dim.",
        )
        require(
            self.heads % self.num_kv_heads == 0,
            f"model.kv_heads={self.kv_heads} does not divide model.heads={self.heads}. Choose a divisor.",
        )

    def _check_rotary(self) -> None:
        require_choice("model.yarn_ramp", self.yarn_ramp, ("rounded", "exact", "llama3"))
        if self.yarn_factor is not None:
            require(self.yarn_factor >= 1, f"model.yarn_factor={self.yarn_factor} is below 1.")
            require(
                self.rope_theta > 1,  # YaRN divides by its logarithm
                f"model.rope_theta={self.rope_theta} must be above 1 with model.yarn_factor={self.yarn_factor}. "
                "10000 is usual.",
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

    def is_moe_position(self, layer: int) -> bool:
        """Whether that block has an MoE layer, unless `dense` replaces it. Those of MTP follow the last one."""
        if layer >= self.layers:
            return self.dense_layers < self.layers
        return layer >= self.dense_layers and (layer + 1) % self.moe_every == 0

    @property
    def moe_layers(self) -> list[int]:
        return [] if self.dense else list(filter(self.is_moe_position, range(self.layers + self.mtp_depth)))

    def recomputes(self, half: str) -> bool:
        """Whether backward runs a block's "attention", or its "mlp", again."""
        return self.recompute in (True, half)

    @property
    def embeds_twice(self) -> bool:
        """Whether what follows the last block needs the embedding too."""
        return self.tie_embeddings or self.mtp_depth > 0

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.sliding_layers is None or layer in self.sliding_layers else None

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

    def mlp_width(self, layer: int) -> int:
        """Of a dense block. One that stands in for an MoE layer is as wide as the experts that a token would use."""
        if not self.model.is_moe_position(layer):
            return self.model.dense_size
        return self.topk.k * self.model.expert_width + self.moe.shared_size(self.model.expert_width)

    def for_inference(self) -> "Architecture":
        """Without MTP, and without a capacity limit, under which a token's output would depend on its batch."""
        return Architecture(
            model=replace(self.model, recompute=False, compile=False, mtp_depth=0),
            moe=replace(self.moe, capacity_factor=None, drop_by="score", pad_to_capacity=False),
            router=self.router,
            topk=self.topk,
            backend=self.backend,
        )
