"""What describes one MoE layer. conf/config.yaml explains each key."""

import warnings
from dataclasses import dataclass

from moe.config.limits import require_within_limits
from moe.errors import require, require_choice, require_non_negative, require_positive
from moe.registry import BACKENDS, SCORES, SELECTIONS

DEFAULT_LIMITS = {"clamped_swiglu": 10.0, "gpt_oss_swiglu": 7.0}
ACTIVATIONS = ("swiglu", "geglu", "reglu", *DEFAULT_LIMITS)


@dataclass(kw_only=True)
class MoEConfig:
    num_experts: int
    num_shared: int = 0
    shared_width: int | None = None
    shared_gate: bool = False
    activation: str = "swiglu"
    activation_limit: float | None = None
    linear_bias: bool = False
    capacity_factor: float | None = None
    drop_by: str = "score"
    pad_to_capacity: bool = False
    hash_layers: int = 0

    def __post_init__(self) -> None:
        require_within_limits("moe", self)
        require_positive("moe", self, "num_experts", "shared_width", "activation_limit", "capacity_factor")
        require_choice("moe.drop_by", self.drop_by, ("score", "position"))
        require(
            self.capacity_factor is not None or not self.pad_to_capacity,
            "moe.pad_to_capacity=true needs a capacity to pad to. Set moe.capacity_factor, for example to 1.25.",
        )
        require_non_negative("moe", self, "num_shared", "hash_layers")
        require(
            not self.shared_gate or self.num_shared or self.shared_width,
            "moe.shared_gate=true needs a shared expert to gate. Set moe.num_shared or moe.shared_width.",
        )
        require_choice("moe.activation", self.activation, ACTIVATIONS)
        require(
            self.activation_limit is None or self.activation in DEFAULT_LIMITS,
            f"moe.activation_limit={self.activation_limit} has no effect on moe.activation={self.activation}. "
            f"Remove it, or choose {' or '.join(DEFAULT_LIMITS)}.",
        )

    def shared_size(self, expert_width: int) -> int:
        """The inner width of the one MLP that is all the shared experts."""
        return self.shared_width or self.num_shared * expert_width


@dataclass(kw_only=True)
class RouterConfig:
    score: str = "softmax"
    renormalize: bool = True
    scale: float = 1.0
    logit_bias: bool = False

    def __post_init__(self) -> None:
        SCORES.require(self.score)
        require_positive("router", self, "scale")

    @property
    def weights_sum_to_one(self) -> bool:
        """Before scaling. A softmax over the k chosen logits renormalises by its nature."""
        return self.renormalize or self.score == "topk_softmax"


@dataclass(kw_only=True)
class TopKConfig:
    k: int
    groups: int = 1
    keep_groups: int = 1
    group_score_top: int = 2
    selection: str = "topk"

    def __post_init__(self) -> None:
        SELECTIONS.require(self.selection)
        require_positive("topk", self, "k", "groups", "keep_groups", "group_score_top")
        require(
            self.keep_groups <= self.groups,
            f"topk.keep_groups={self.keep_groups} is more than topk.groups={self.groups}. Keep fewer, or make more.",
        )

    @property
    def limits_groups(self) -> bool:
        return self.keep_groups < self.groups

    def check_fits(self, num_experts: int) -> None:
        require(self.k <= num_experts, f"topk.k={self.k} is more than moe.num_experts={num_experts}. Lower topk.k.")
        require(
            num_experts % self.groups == 0,
            f"topk.groups={self.groups} does not divide moe.num_experts={num_experts}. Choose a divisor.",
        )
        size = num_experts // self.groups
        require(
            self.k <= self.keep_groups * size,
            f"topk.k={self.k} is more than the {self.keep_groups * size} experts that topk.keep_groups="
            f"{self.keep_groups} groups of {size} hold. Lower topk.k, or keep more groups.",
        )
        require(
            not self.limits_groups or self.group_score_top <= size,
            f"topk.group_score_top={self.group_score_top} is more than the {size} in each of topk.groups="
            f"{self.groups} groups of experts. Lower it, or make fewer groups.",
        )


@dataclass(kw_only=True)
class BackendConfig:
    name: str
    permute_fusion: str = "auto"
    gate: str = "matmul"
    attention: str = "auto"

    def __post_init__(self) -> None:
        BACKENDS.require(self.name, also=("auto",))
        self.permute_fusion = self.permute_fusion.lower()  # YAML's booleans arrive as "True" and "False"
        require_choice("backend.permute_fusion", self.permute_fusion, ("auto", "true", "false"))
        require_choice("backend.gate", self.gate, ("matmul", "pypto"))
        require_choice("backend.attention", self.attention, ("auto", "sdpa", "flash"))


def check_routing(num_experts: int, router: RouterConfig, topk: TopKConfig) -> None:
    topk.check_fits(num_experts)
    if topk.k == 1 and router.weights_sum_to_one:
        warnings.warn(
            "topk.k=1 with renormalised weights makes every weight constant, so the language-model loss gives the "
            "router no gradient. Set router.renormalize=false, with a router other than topk_softmax.",
            stacklevel=1,  # one location, so that a model of many layers warns once
        )
