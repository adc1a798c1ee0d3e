"""What the benchmarks share: timing in turns, and SonicMoE with its own tuning."""

import functools
import importlib
import importlib.util
import random
import statistics
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

Work = Callable[[], object]


class Timing(NamedTuple):
    """Of one call, in milliseconds."""

    median: float
    least: float
    most: float


def time_in_turns(contenders: dict[str, Work], rounds: int, calls: int) -> dict[str, Timing]:
    """They take turns of `calls` calls, so that they meet the same clocks.

    Each round has a new order: a card at its power limit sets its clock by what has just run.
    """
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(rounds):
        for name in random.Random(turn).sample(list(contenders), len(contenders)):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            contenders[name]()  # fills the queue, as the layers before it would
            start.record()
            for _ in range(calls):
                contenders[name]()
            end.record()
            end.synchronize()
            samples[name].append(start.elapsed_time(end) / calls)
    return {name: Timing(statistics.median(each), min(each), max(each)) for name, each in samples.items()}


def graphed(work: Work, pool: Any = None) -> Work:
    """The same kernels as a CUDA graph, which leaves the host out. `work` must have run before.

    Graphs of one `pool` share their memory, and so overwrite each other's results.
    """
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool):
        work()
    return graph.replay


def waits_for_the_gpu(work: Work) -> bool:
    """Such work cannot be a graph, and a capture that fails can spoil all that the process does after it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        work()
        torch.cuda.set_sync_debug_mode("default")
    return any("called a synchronizing" in str(warning.message) for warning in caught)


def print_kernels(work: Work) -> None:
    """In microseconds."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    kernels = [event for event in profile.events() if event.device_time_total > 0]
    print("    " + ", ".join(f"{event.name[:24]} {event.device_time_total:.0f}" for event in kernels), flush=True)


def sonicmoe_unsupported_reason() -> str | None:
    """Words that follow "it". The backend's own check would also accept the Hub kernel."""
    if not importlib.util.find_spec("sonicmoe"):
        return "needs the sonicmoe package, which is not installed."
    if not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] < 9:
        return "needs a Hopper GPU or a later one."
    return None


def tuned_sonicmoe(expert_ids: Tensor, hidden: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """The `sonicmoe` package itself, which tunes its products for each shape. `backend=sonicmoe` has fixed tiles."""
    function, swiglu = _load_sonicmoe()
    tokens = _slot_tokens(*expert_ids.shape, hidden.device)
    slots = weights.flatten(), tokens, expert_ids.flatten().int()
    matrices = gate_up.permute(1, 2, 0), None, down.permute(1, 2, 0), None
    return function(hidden, *slots, *matrices, len(gate_up), None, swiglu, concat_layout=True)[0]


@functools.cache
def _slot_tokens(tokens: int, k: int, device: torch.device) -> Tensor:
    return torch.arange(tokens, device=device, dtype=torch.int32).repeat_interleave(k)


@functools.cache
def _load_sonicmoe() -> tuple[Callable[..., tuple[Tensor, Tensor]], object]:
    package = importlib.import_module("sonicmoe")
    # With all its tiles, this one memory-bound kernel tunes for more than four minutes.
    tuner = package.functional.reduction_over_k_gather.token_gather_sum_kernel
    tuner.configs = [
        each
        for each in tuner.configs
        if each.kwargs["BLOCK_K"] in (1, 4, 8) and each.kwargs["BLOCK_H"] in (512, 1024) and each.num_warps == 4
    ]
    return package.moe_general_routing_inputs, package.enums.ActivationType.SWIGLU
