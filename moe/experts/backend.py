"""What a backend is, how one is chosen, and the one way in which it is called."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from moe.errors import UserError
from moe.experts.activations import Activation
from moe.experts.weights import ExpertWeights
from moe.registry import BACKENDS

_PREFERRED = ("npu", "triton", "grouped_mm", "reference")


@dataclass(frozen=True)
class Workload:
    device: torch.device
    dtype: torch.dtype
    activation: Activation
    hidden: int
    width: int
    fp8: bool = False  # the products cast their operands from `dtype`


@dataclass(frozen=True)
class Hints:
    """What a backend may use or ignore. The result is the same either way."""

    max_slots: int | None = None  # no more slots than this are not sentinels, so buffers need not have T * K rows
    capacity: int | None = None  # no expert has more slots than this, so each may get a buffer of that many rows
    fuse_permute: bool = True  # where a backend has both ways
    # Running sums of the gate-up and down matrices' gradients, [E, out, in]. A backend may add to them itself, and
    # then gives autograd no gradient for that matrix.
    gradient_sums: tuple[Tensor | None, Tensor | None] = (None, None)
    casts: tuple[Tensor | None, Tensor | None] = (None, None)  # of those two matrices to FP8, by `KeptCasts`


NO_HINTS = Hints()


class Compute(Protocol):
    """The one signature of every backend."""

    def __call__(
        self, hidden: Tensor, expert_ids: Tensor, weights: Tensor, experts: ExpertWeights, hints: Hints
    ) -> Tensor:
        """The weighted sum [T, H] of the experts `expert_ids` [T, K] applied to `hidden` [T, H].

        `hidden` and `experts` are plain tensors of one dtype, and `weights` [T, K] is at least fp32. An id at or above
        the number of experts is a sentinel: its slot adds nothing to the output or to any gradient. A token may
        repeat another id only if `hints.max_slots` is given and `hints.capacity` is not.
        """


def choose_backend(name: str, workload: Workload) -> tuple[str, str]:
    """The backend that will run, and the reason. One that was asked for by name runs, or this raises."""
    if workload.fp8:
        return _choose_for_fp8(name, workload)
    # Our Triton kernels are exact in fp32, but use no tensor cores there.
    preferred = [option for option in _PREFERRED if option != "triton" or workload.dtype != torch.float32]
    best = next(option for option in preferred if BACKENDS[option].unsupported_reason(workload) is None)
    if name == "auto":
        return best, f"the first of {', '.join(preferred)} that runs here"
    if (reason := BACKENDS[name].unsupported_reason(workload)) is not None:
        raise UserError(f"backend={name} cannot run: it {reason}\nbackend={best} will run here.")
    return name, "as asked"


def _choose_for_fp8(name: str, workload: Workload) -> tuple[str, str]:
    """Only on a CPU does `auto` take the emulation, which an accelerator's user would not expect."""
    chosen, reason = name, "as asked"
    if name == "auto":
        on_cpu = workload.device.type == "cpu"
        chosen, reason = ("reference", "which emulates FP8") if on_cpu else ("triton", "which has FP8 kernels")
    backend = BACKENDS[chosen]
    if (why := backend.unsupported_reason(workload) if backend.fp8 else "has no FP8 products.") is not None:
        runs = "backend=triton will run it here" if BACKENDS["triton"].unsupported_reason(workload) is None else None
        raise UserError(
            f"backend={chosen} cannot run trainer.precision=fp8: it {why}\n"
            f"{runs or 'backend=reference emulates it, slowly'}. Or take backend=auto without FP8."
        )
    return chosen, reason


def compute_dtype(hidden: Tensor) -> torch.dtype:
    """Autocast's dtype where it is on. It casts neither grouped products nor custom kernels, so we do."""
    device = hidden.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype


def run_experts(
    compute: Compute,
    hidden: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    experts: ExpertWeights,
    hints: Hints = NO_HINTS,
) -> Tensor:
    """`compute` for weights of any dtype and orientation, DTensors included."""
    dtype = compute_dtype(hidden)
    weights = weights.to(torch.promote_types(dtype, torch.float32))
    with torch.autocast(hidden.device.type, enabled=False):
        return compute(hidden.to(dtype), expert_ids, weights, experts.prepared(dtype), hints)
