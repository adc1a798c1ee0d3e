"""Our experts backends as `experts_implementation="moe_<backend>"` in Hugging Face transformers."""

import functools
import math
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from moe.config.layer import ACTIVATIONS, DEFAULT_LIMITS
from moe.errors import UserError
from moe.experts.activations import Activation
from moe.experts.backend import Hints, Workload, compute_dtype, run_experts
from moe.experts.weights import ExpertWeights
from moe.internals import MODULE_BOOKKEEPING, guard_scalar, own_parameters, own_parts
from moe.parallel.dtensor import to_local
from moe.registry import BACKENDS

__all__ = ["register"]

_CUSTOM = "custom"
_THEIRS = 'Choose one of transformers\' own, such as experts_implementation="eager".'
_WEIGHTS = [f"{matrix}_proj{suffix}" for matrix in ("gate_up", "up", "down") for suffix in ("", "_bias")]


def register() -> tuple[str, ...]:
    """Adds our backends to transformers, for the whole process, and returns their names. Call it before loading."""
    try:
        from transformers.integrations.moe import ExpertsInterface
    except ImportError as error:
        raise ImportError(
            f"moe.interop.transformers needs transformers, and could not import its experts interface ({error}). "
            "Install it: pip install 'transformers>=5.17'."
        ) from error
    forwards = {f"moe_{name}": _forward_with(name) for name in _offered()}
    for name, function in forwards.items():
        ExpertsInterface.register(name, function)
    return tuple(forwards)


def _offered() -> list[str]:
    return [name for name in BACKENDS if not BACKENDS[name].oracle]


@functools.cache
def _forward_with(backend: str) -> Callable[..., Tensor]:
    # Models name these arguments in several ways, and pass them by position.
    def forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        experts = _weights_for(backend, module, hidden_states)
        # A hash router may repeat an expert for one token. The hint makes an NPU permute by index, which allows that.
        hints = Hints(max_slots=top_k_index.numel() if backend == "npu" else None)
        output = run_experts(BACKENDS[backend].function, hidden_states, top_k_index, top_k_weights, experts, hints)
        return output.to(hidden_states.dtype)

    return forward


def _weights_for(backend: str, module: Any, hidden: Tensor) -> ExpertWeights:
    """The module's experts, if `backend` can compute them."""
    first = "gate_up_proj" if module.has_gate else "up_proj"
    up, down = getattr(module, first), module.down_proj
    refusal = _unsupported_module_reason(module, up, down)
    remedy = _THEIRS
    if refusal is None:
        width = guard_scalar(down.shape[1 if module.is_transposed else 2])
        # grouped_mm gains nothing from knowing the activation. Sharding wraps each layer's `forward` in a new function.
        outline = _outline(module, skip="forward") if module.has_gate and backend != "grouped_mm" else None
        workload = (hidden.device, compute_dtype(hidden), guard_scalar(hidden.shape[1]), width)
        activation, limit, refusal, remedy = _decide(backend, outline, *workload)
    if refusal is not None:
        raise UserError(
            f'experts_implementation="moe_{backend}" cannot run {type(module).__name__}: it {refusal}\n{remedy}'
        )
    own = module._apply_gate if module.has_gate else module.act_fn
    return ExpertWeights(
        up,
        down,
        getattr(module, f"{first}_bias") if module.has_bias else None,
        module.down_proj_bias if module.has_bias else None,
        activation=Activation(activation, limit),
        interleaved=not module.is_concatenated,
        transposed=module.is_transposed,
        custom=own if activation == _CUSTOM else None,
    )


def _unsupported_module_reason(module: Any, up: Tensor, down: Tensor) -> str | None:
    """Why none of our backends can compute this module, as words that follow "it"."""
    if getattr(module, "has_post_expert_norm", False):
        return "has no place for a norm after each expert."
    # Sentinels' rows hold garbage inside the activation, which would reach the gradient of a parameter there.
    extra = [name for name, each in own_parameters(module).items() if each is not None and name not in _WEIGHTS]
    if isinstance(act_fn := getattr(module, "act_fn", None), nn.Module):
        extra += [f"act_fn.{name}" for name, _ in act_fn.named_parameters()]
    if extra:
        return f"trains only the projections and their biases, and these experts also have {', '.join(extra)}."
    for matrix in (up, down):
        if not matrix.is_floating_point() or matrix.element_size() < 2:
            return f"needs unquantised weights, and these are {matrix.dtype}."
        held, whole = tuple(to_local(matrix).shape), (module.num_experts, *matrix.shape[1:])
        if held != whole:
            return f"needs all that the expert ids refer to on this rank, a weight of shape {whole}, and has {held}."
    return None


@torch.compiler.assume_constant_result
def _decide(
    backend: str, outline: Any, device: torch.device, dtype: torch.dtype, hidden: int, width: int
) -> tuple[str, float | None, str | None, str]:
    """The activation's name and limit, why `backend` cannot run if it cannot, and what to use instead."""
    activation = Activation(_CUSTOM) if outline is None else _recognise(outline, width)
    workload = Workload(device, dtype, activation, hidden, width)
    refusal = BACKENDS[backend].unsupported_reason(workload)
    if activation.name == _CUSTOM and BACKENDS[backend].fused:
        refusal = f"fuses the activation, and that of these experts is none of {', '.join(ACTIVATIONS)}."
    if refusal is None:
        return activation.name, activation.limit, None, ""
    unfused = [name for name in _offered() if not BACKENDS[name].fused]  # these can call any activation
    others = [name for name in unfused if BACKENDS[name].unsupported_reason(workload) is None]
    remedy = f'experts_implementation="moe_{others[0]}" will run here.' if others else _THEIRS
    # The backends speak of our trainer's keys, which do not exist here.
    return activation.name, None, re.sub(r" Set trainer\.\S+|\b(moe|model)\.(?=\w+[= ])", "", refusal), remedy


def _outline(value: Any, skip: str = "") -> Any:
    """A module as nested tuples of its class, plain settings and functions. Anything else becomes `...`.

    The activation is recognised from this alone. So a changed setting is noticed, by the cache and by torch.compile's
    guards, and an activation that reads a tensor or the config, which could change unseen, is never recognised.
    """
    if isinstance(value, nn.Module):
        # PEFT parametrizes the weights anew for every call, which gives the module a class that no cache has seen.
        ignored = {skip, "parametrizations", *MODULE_BOOKKEEPING}
        parts = tuple((name, _outline(part)) for name, part in own_parts(value) if name not in ignored)
        return type_before_parametrizations(value), parts
    if isinstance(value, (int, float)):
        return guard_scalar(value)
    return value if value is None or isinstance(value, str) or callable(value) else ...


def _rebuild(outline: Any) -> Any:
    if not isinstance(outline, tuple):
        return outline
    module = object.__new__(outline[0])
    nn.Module.__init__(module)
    for name, part in outline[1]:
        vars(module)[name] = _rebuild(part)
    return module


@functools.lru_cache(maxsize=256)
def _recognise(outline: Any, width: int) -> Activation:
    # A new thread is free of the caller's autocast, grad mode, default device and activation checkpointing.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_probe, _rebuild(outline), width).result()


def _probe(module: Any, width: int) -> Activation:
    """The built-in activation with the values and derivatives of `module._apply_gate`. Configs misname theirs."""
    # Dense where activations bend, then far beyond any limit. No point is a round number, where a kink might be.
    sizes = torch.cat([torch.arange(0.01, 12, 0.2371), torch.logspace(1.1, 8.9, 20)]).double()
    axis = torch.cat([sizes, -sizes])
    pairs = torch.cartesian_prod(axis, axis)
    pairs = pairs[torch.arange(math.ceil(len(pairs) / width) * width) % len(pairs)].view(-1, width, 2)
    gate, up = (half.clone().requires_grad_() for half in pairs.unbind(-1))

    def with_derivatives(output: Tensor) -> Tensor:
        return torch.stack([output, *torch.autograd.grad(output.sum(), (gate, up))])

    packed = torch.stack([gate, up], dim=1 if module.is_concatenated else 2).flatten(1)
    try:
        theirs = with_derivatives(module._apply_gate(packed))
    except Exception:  # it needs what the outline leaves out, or a device
        return Activation(_CUSTOM)
    limits = [None, *(float(value) for value in vars(module).values() if type(value) in (int, float) and value > 0)]
    for name in ACTIVATIONS:
        for limit in limits if name in DEFAULT_LIMITS else [None]:
            activation = Activation(name, limit)
            if torch.allclose(theirs, with_derivatives(activation(gate, up)), rtol=1e-5, atol=1e-6):
                return activation
    return Activation(_CUSTOM)
