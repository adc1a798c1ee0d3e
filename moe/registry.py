"""The parts that a config chooses by name. The built-in ones register as a user's do; docs/extending.md has examples.

Nothing here imports torch, so that checking a name does not wait for it.

A part that runs inside a micro-batch is `capturable` if a CUDA graph may record it once and repeat it: it never waits
for the GPU, no shape in it depends on the data, and it reads no Python value that changes during the run.
"""

import functools
import importlib
import importlib.metadata
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from moe.errors import UserError, require

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)
P = TypeVar("P", bound="Part | Backend")

ENTRY_POINTS = "moe.plugins"


@dataclass(frozen=True)
class Part:
    function: Function
    capturable: bool = False


@dataclass(frozen=True)
class Score(Part):
    log: Function | None = None
    rank: Function | None = None


@dataclass(frozen=True)
class Loss(Part):
    summed_in: str | None = None


@dataclass(frozen=True)
class BiasRule(Part):
    statistic: Function | None = None


@dataclass(frozen=True)
class Backend:
    function: Function
    unsupported_reason: Callable[[Any], str | None]
    capturable: Callable[[Any], bool]
    fused: bool
    oracle: bool
    adapters: bool
    fp8: bool


@dataclass(frozen=True)
class Optimizer(Part):
    fused: bool = False


class Registry(Generic[P]):
    """The parts of one kind. `built_in` names ours, and the module that registers each when it is first needed."""

    def __init__(self, key: str, built_in: Mapping[str, str], reserved: tuple[str, ...] = ()) -> None:
        self.key, self.built_in, self._reserved = key, built_in, reserved
        self._parts: dict[str, P] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self.built_in, *self._parts]))

    def __getitem__(self, name: str) -> P:
        if name not in self._parts:
            self.require(name)
            if name in self.built_in:
                importlib.import_module(self.built_in[name])
        return self._parts[name]

    def require(self, name: str, also: tuple[str, ...] = ()) -> None:
        """`name` may come from a stored file, so it is only ever compared."""
        if name not in (*also, *self):
            _load_installed_plugins()
        require(
            name in (*also, *self),
            f"{self.key}={name} is unknown. Choose one of: {', '.join((*also, *self))}.\n"
            "If a plug-in registers it, add plugins=[FILE], or --plugin FILE to a command that takes no overrides.",
        )

    def decorator(self, name: str, make: Callable[[Function], P]) -> Callable[[F], F]:
        require(
            isinstance(name, str) and re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII),
            f"A part of {self.key} needs a name of letters, digits and underscores, as in @moe.register_score('tanh'), "
            f"and got {name!r}.",
        )

        def register(function: F) -> F:
            origin = getattr(function, "__module__", None)
            require(
                self.built_in.get(name, origin) == origin and name not in self._reserved,
                f"{origin} cannot register {self.key}={name}: that name is built in. Choose another.",
            )
            if name in self._parts and (earlier := getattr(self._parts[name].function, "__module__", None)) != origin:
                warnings.warn(f"{origin} replaces the {self.key}={name} of {earlier}.", stacklevel=2)
            self._parts[name] = make(function)
            return function

        return register


@functools.cache
def _load_installed_plugins() -> None:
    for entry in importlib.metadata.entry_points(group=ENTRY_POINTS):
        try:
            entry.load()
        except Exception as error:  # foreign code: any error can come out
            raise UserError(
                f"The installed plug-in {entry.value} does not load: {error!r}. Mend or remove it."
            ) from error


SCORES = Registry[Score](
    "router.score", dict.fromkeys(("softmax", "topk_softmax", "sigmoid", "sqrtsoftplus"), "moe.routing.scores")
)
SELECTIONS = Registry[Part]("topk.selection", {"topk": "moe.routing.topk"})
LOSSES = Registry[Loss](
    "balance.losses",
    {"z_loss": "moe.routing.balance"},
    reserved=(  # metrics and keys
        *("loss", "aux_loss", "mtp_loss", "grad_norm", "lr", "tokens"),
        *("aux_coeff", "z_coeff", "mtp_coeff", "bias_rate"),
    ),
)
BIAS_RULES = Registry[BiasRule](
    "balance.bias_rule", {"sign": "moe.routing.balance", "quantile": "moe.routing.quantile"}
)
BACKENDS = Registry[Backend](
    "backend",
    {
        "grouped_mm": "moe.experts.grouped_mm",
        "npu": "moe.experts.npu.backend",
        "reference": "moe.experts.reference",
        "sonicmoe": "moe.experts.sonicmoe.backend",
        "triton": "moe.experts.triton",
    },
    reserved=("auto",),
)
OPTIMIZERS = Registry[Optimizer]("optim.name", {"adamw": "moe.training.optim.adamw", "muon": "moe.training.optim.muon"})
SCHEDULES = Registry[Part](
    "optim.schedule", dict.fromkeys(("cosine", "linear", "wsd", "constant"), "moe.training.optim.schedules")
)


def register_score(
    name: str, *, log: Function | None = None, rank: Function | None = None, capturable: bool = False
) -> Callable[[F], F]:
    """For `router.score`: fp32 logits [T, E] -> positive scores [T, E].

    `log` gives their logarithm without underflow. `rank` gives what the selection compares, if not the scores.
    """
    return SCORES.decorator(name, lambda function: Score(function, capturable, log, rank))


def register_selection(name: str, *, capturable: bool = False) -> Callable[[F], F]:
    """For `topk.selection`: (scores plus the selection bias [T, E], `TopKConfig`) -> K distinct expert ids [T, K]."""
    return SELECTIONS.decorator(name, lambda function: Part(function, capturable))


def register_loss(name: str, *, capturable: bool = False, summed_in: str | None = None) -> Callable[[F], F]:
    """For `balance.losses`: one layer's `TokenRouting` -> each token's loss [T].

    `summed_in` names the field of `RoutingStats` in which the router has already summed it.
    """
    return LOSSES.decorator(name, lambda function: Loss(function, capturable, summed_in))


def register_bias_rule(name: str, *, statistic: Function | None = None, capturable: bool = False) -> Callable[[F], F]:
    """For `balance.bias_rule`: (one layer's bias [E], the step's counts [E], the rate) -> its next bias [E].

    `statistic` maps one micro-batch's `ScoredTokens` to a tensor, whose sum over the global batch is then a fourth
    argument. It alone runs inside a micro-batch, and so it alone need be `capturable`.
    """
    return BIAS_RULES.decorator(name, lambda function: BiasRule(function, capturable or statistic is None, statistic))


def register_backend(
    name: str,
    *,
    unsupported_reason: Callable[[Any], str | None] = lambda workload: None,
    capturable: bool | Callable[[Any], bool] = False,
    fused: bool = False,
    oracle: bool = False,
    adapters: bool = False,
    fp8: bool = False,
) -> Callable[[F], F]:
    """For `backend.name`: a function as `moe.experts.backend.Compute` describes it.

    `unsupported_reason` says why it cannot compute a `Workload`, in words that follow "it", and `capturable` may depend
    on one too. A `fused` backend has its activations built in, and keeps only the pre-activation for backward. An
    `oracle` checks the others, so the rest of its model shares no kernel with theirs. One that takes `adapters`
    applies LoRA's factors itself; any other gets matrices with the adapters merged in. One that has `fp8`
    honours `ExpertWeights.fp8`; any other refuses `trainer.precision=fp8`.
    """

    def make(function: Function) -> Backend:
        captures = capturable if callable(capturable) else lambda workload: capturable
        return Backend(function, unsupported_reason, captures, fused, oracle, adapters, fp8)

    return BACKENDS.decorator(name, make)


def register_optimizer(name: str, *, fused: bool = False) -> Callable[[F], F]:
    """For `optim.name`: (parameter groups, `OptimConfig`) -> a `torch.optim.Optimizer`.

    A `fused` one is a `moe.training.optim.adamw.AdamW`, which clips, skips and reads bf16 gradients by itself.
    """
    return OPTIMIZERS.decorator(name, lambda function: Optimizer(function, fused=fused))


def register_schedule(name: str) -> Callable[[F], F]:
    """For `optim.schedule`: (a step after the warm-up, `OptimConfig`) -> its learning rate as a share of `optim.lr`."""
    return SCHEDULES.decorator(name, Part)
