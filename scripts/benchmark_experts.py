"""Times the routed experts, forward and backward, for every backend in one process: python scripts/benchmark_experts.py

Each result is first checked against `reference`. The backends then take turns, so that they meet the same clocks.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version

import torch
from benchmarking import Work, print_kernels, sonicmoe_unsupported_reason, time_in_turns, tuned_sonicmoe
from torch import Tensor

from moe.experts.activations import Activation
from moe.experts.backend import run_experts
from moe.experts.weights import ExpertWeights
from moe.kernels.support import triton_unsupported_reason
from moe.registry import BACKENDS

SHAPES = {  # T, H, I, E, K
    "glm45": (16384, 5120, 1536, 160, 8),
    "qwen3_30b": (32768, 2048, 768, 128, 8),
    "fine": (24576, 1536, 256, 128, 8),
    "small_batch": (4096, 2048, 1024, 64, 8),
}
# The spread of a per-expert offset on unit normal logits. 0.5 gives the busiest expert about five times the mean load.
ROUTINGS = {"even": 0.0, "skewed": 0.5}
CONTENDERS = ("triton", "sonicmoe", "grouped_mm", "grouped_mm+compile")
TOLERANCE = 2e-2  # by relative norm; both sides round to bf16
MIB = 2**20

Forward = Callable[..., Tensor]


@dataclass
class Problem:
    expert_ids: Tensor
    leaves: tuple[Tensor, ...]  # hidden, weights, gate_up, down
    upstream: Tensor

    def step(self, forward: Forward) -> list[Tensor]:
        output = forward(self.expert_ids, *self.leaves)
        return [output.detach(), *torch.autograd.grad(output, self.leaves, self.upstream)]


def make_problem(shape: tuple[int, ...], skew: float) -> Problem:
    tokens, hidden, width, experts, k = shape
    torch.manual_seed(0)

    def draw(*size: int, std: float = 1.0) -> Tensor:
        return torch.empty(size, device="cuda", dtype=torch.bfloat16).normal_(0, std)

    logits, ids = (torch.randn(tokens, experts, device="cuda") + skew * torch.randn(experts, device="cuda")).topk(k)
    gate_up, down = draw(experts, 2 * width, hidden, std=hidden**-0.5), draw(experts, hidden, width, std=width**-0.5)
    leaves = draw(tokens, hidden), logits.softmax(-1), gate_up, down
    return Problem(ids, tuple(leaf.requires_grad_() for leaf in leaves), draw(tokens, hidden))


def make_forward(contender: str) -> Forward:
    if contender == "sonicmoe":
        return tuned_sonicmoe
    name, _, compiled = contender.partition("+")
    backend = BACKENDS[name]

    def forward(expert_ids: Tensor, hidden: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        return run_experts(
            backend.function, hidden, expert_ids, weights, ExpertWeights(gate_up, down, activation=Activation())
        )

    return torch.compile(forward, fullgraph=True, dynamic=False) if compiled else forward


def worst_error(actual: list[Tensor], expected: list[Tensor]) -> float:
    """NaN if any result holds one."""
    norms = [
        (left - right).norm(dtype=torch.float32) / right.norm(dtype=torch.float32)
        for left, right in zip(actual, expected, strict=True)
    ]
    return torch.stack(norms).max().item()


def kept_for_backward(problem: Problem, forward: Forward) -> int:
    before = torch.cuda.memory_allocated()
    output = forward(problem.expert_ids, *problem.leaves)
    return torch.cuda.memory_allocated() - before - output.nbytes


def compare(shape: str, routing: str, forwards: dict[str, Forward], options: argparse.Namespace) -> dict[str, float]:
    """Prints a row for each contender, and returns their times."""
    tokens, hidden, width, experts, k = SHAPES[shape]
    problem = make_problem(SHAPES[shape], ROUTINGS[routing])
    busiest = problem.expert_ids.flatten().bincount().max().item() * experts / (tokens * k)
    print(f"{shape}, {routing} routing (busiest expert {busiest:.1f}x the mean)")

    expected, notes = problem.step(make_forward("reference")), {}
    for name, forward in forwards.items():
        torch.cuda.synchronize()
        start = time.perf_counter()
        error = worst_error(problem.step(forward), expected)
        first_call = time.perf_counter() - start
        if not error <= TOLERANCE:
            raise SystemExit(f"{name} differs from the reference by {error:.1e}.")
        kept = kept_for_backward(problem, forward) / MIB
        notes[name] = f"kept {kept:5.0f} MiB  error {error:.1e}  first call {first_call:4.1f} s"
    del expected

    steps: dict[str, Work] = {name: functools.partial(problem.step, forward) for name, forward in forwards.items()}
    times = time_in_turns(steps, options.rounds, options.calls)
    for name, (median, least, most) in times.items():
        rate = 18 * tokens * k * hidden * width / median / 1e9
        print(f"  {name:19}{median:6.2f} ms ({least:.2f}-{most:.2f}) {rate:4.0f} TFLOP/s  {notes[name]}", flush=True)
        if name in options.profile:
            print_kernels(steps[name])
    return {name: timing.median for name, timing in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--routings", nargs="+", choices=ROUTINGS, default=list(ROUTINGS))
    parser.add_argument("--backends", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--rounds", type=int, default=5, help="turns per backend; the median is reported")
    parser.add_argument("--calls", type=int, default=5, help="calls queued in each turn")
    parser.add_argument("--profile", nargs="+", choices=CONTENDERS, default=[], help="also print their kernels, in us")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA GPU.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {version('triton')}, bf16")

    for name, reason in (
        ("triton", triton_unsupported_reason(torch.device("cuda"))),
        ("sonicmoe", sonicmoe_unsupported_reason()),
    ):
        if reason and name in options.backends:
            print(f"Leaving out {name}: it {reason}")
            options.backends.remove(name)

    speedups: dict[str, dict[str, float]] = {routing: {} for routing in options.routings}
    for shape in options.shapes:
        forwards = {name: make_forward(name) for name in options.backends}
        for routing in options.routings:
            times = compare(shape, routing, forwards, options)
            if (ours := times.pop("triton", None)) and times:
                speedups[routing][shape] = min(times.values()) / ours

    for routing, ratios in speedups.items():
        if ratios:
            each = ", ".join(f"{shape} {ratio:.2f}x" for shape, ratio in ratios.items())
            mean = statistics.geometric_mean(ratios.values())
            print(f"triton against the fastest peer, {routing} routing: {each}; geometric mean {mean:.2f}x")


if __name__ == "__main__":
    main()
