"""Recomputation that repeats the choices of its first pass, so that rounding cannot turn a near-tie the other way.

Eagerly, the first pass keeps its choices and the second reads them back. Under torch.compile there is no second call:
the operators that choose are marked as saved, and the compiler leaves them out of what it recomputes. Selective
checkpointing could do both, but eagerly it would take every operation of a block through Python.
"""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from moe.internals import is_being_compiled

Choice = tuple[Tensor, ...]

_SAVED = ("moe.fused_routing.default", "moe.keep.default")


def recompute(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls it now, and again in backward in place of keeping its activations."""
    return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False, context_fn=_contexts)


def once(choose: Callable[[], Choice]) -> Choice:
    """`choose()`, or in a recomputation what it gave at first. For the body of an operator that `_SAVED` names."""
    current = _current.get()
    return choose() if current is None else current.take(choose)


def kept(choose: Callable[[], Tensor], is_recomputed: bool) -> Tensor:
    """`once` for plain PyTorch, without a gradient. A compiled model pays for it only if it `is_recomputed`."""
    if torch.compiler.is_compiling():
        return _keep(choose()) if is_recomputed else choose()
    return once(lambda: (choose(),))[0]


class _Pass:
    """A backward pass with `retain_graph` enters the second one again."""

    def __init__(self, choices: list[Choice], repeats: bool) -> None:
        self._choices, self._repeats = choices, repeats

    def __enter__(self) -> None:
        self._earlier: Iterator[Choice] = iter(self._choices)
        self._token = _current.set(self)

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)

    def take(self, choose: Callable[[], Choice]) -> Choice:
        # Detached both ways, since autograd ties the tensors that an operator returns to that pass's graph.
        if self._repeats:
            return tuple(each.detach() for each in next(self._earlier))
        choice = choose()
        self._choices.append(tuple(each.detach() for each in choice))
        return choice


_current: ContextVar[_Pass | None] = ContextVar("pass", default=None)


def _contexts() -> tuple[Any, Any]:
    """Decides when it is called: after a graph break, a compiled block runs its checkpoint eagerly."""
    if is_being_compiled():
        return create_selective_checkpoint_contexts(_policy)
    choices: list[Choice] = []
    return _Pass(choices, repeats=False), _Pass(choices, repeats=True)


def _policy(context: Any, operator: Any, *arguments: Any, **options: Any) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if str(operator) in _SAVED else CheckpointPolicy.PREFER_RECOMPUTE


@torch.library.custom_op("moe::keep", mutates_args=())
def _keep(choice: Tensor) -> Tensor:
    return once(lambda: (choice.clone(),))[0]


_keep.register_fake(torch.empty_like)
