"""Times the routed experts, forward and backward, for every backend in one process: python scripts/benchmark_experts.py

Each result is first checked against `reference`. The backends then take turns, so that they meet the same clocks.
Each is timed as it is and as a CUDA graph, and its better time counts. `triton+fp8` is checked against the emulation;
its time includes every cast, and a quarter of the weights', which a step of four micro-batches makes once.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import torch
from benchmarking import (
    Work,
    graphed,
    print_kernels,
    sonicmoe_unsupported_reason,
    time_in_turns,
    tuned_sonicmoe,
    waits_for_the_gpu,
)
from torch import Tensor

from moe.experts.activations import Activation
from moe.experts.backend import Hints, run_experts
from moe.experts.weights import ExpertWeights
from moe.kernels.fp8.buffers import empty_casts
from moe.kernels.support import fp8_unsupported_reason, triton_unsupported_reason
from moe.registry import BACKENDS

SHAPES = {  # T, H, I, E, K
    "glm45": (16384, 5120, 1536, 160, 8),
    "qwen3_30b": (32768, 2048, 768, 128, 8),
    "fine": (24576, 1536, 256, 128, 8),
    "small_batch": (4096, 2048, 1024, 64, 8),
    "olmoe": (16384, 2048, 1024, 64, 8),
    "few_wide": (16384, 7168, 2048, 8, 2),  # as one rank has under expert parallelism
}
LARGE = [name for name, (tokens, _, width, *_) in SHAPES.items() if tokens >= 16384 and width >= 768]
# The spread of a per-expert offset on unit normal logits. 0.5 gives the busiest expert about five times the mean load.
ROUTINGS = {"even": 0.0, "skewed": 0.5}
FP8 = "triton+fp8"
OURS, PEERS = ("triton", FP8), ("sonicmoe", "grouped_mm", "grouped_mm+compile")
CONTENDERS = *OURS, *PEERS
CALLS_PER_CAST = 4
TOLERANCE = 2e-2  # by relative norm; both sides round to bf16
FP8_TOLERANCE = 3e-2  # a cast magnifies the tensor cores' rounding. FP8 itself is 6e-2 from bf16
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


def make_forward(contender: str, casts: tuple[Any, Any] = (None, None)) -> Forward:
    if contender == "sonicmoe":
        return tuned_sonicmoe
    name, _, variant = contender.partition("+")
    backend, hints = BACKENDS[name], Hints(casts=casts)

    def forward(expert_ids: Tensor, hidden: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        experts = ExpertWeights(gate_up, down, activation=Activation(), fp8=variant == "fp8")
        return run_experts(backend.function, hidden, expert_ids, weights, experts, hints)

    return torch.compile(forward, fullgraph=True, dynamic=False) if variant == "compile" else forward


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


def check(name: str, forward: Forward, problem: Problem, expected: list[Tensor]) -> str:
    """Ends the run if it is wrong, and otherwise returns the notes for its row."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    error = worst_error(problem.step(forward), expected)
    first_call = time.perf_counter() - start
    if not error <= (FP8_TOLERANCE if name == FP8 else TOLERANCE):
        raise SystemExit(f"{name} differs from the reference by {error:.1e}.")
    kept = kept_for_backward(problem, forward) / MIB
    return f"kept {kept:5.0f} MiB  error {error:.1e}  first call {first_call:4.1f} s"


def keep_casts(problem: Problem) -> tuple[tuple[Tensor, Tensor], Work]:
    """The matrices' casts, and the work of making them anew."""
    from moe.kernels.fp8.casts import fill_casts

    gate_up, down = (leaf.detach() for leaf in problem.leaves[2:])
    casts = empty_casts(gate_up), empty_casts(down)

    def cast() -> None:
        fill_casts(casts[0], gate_up)
        fill_casts(casts[1], down)

    cast()
    return casts, cast


def as_graph(step: Callable[[], list[Tensor]], pool: Any) -> Work | None:
    """None unless a graph holds all of it. A kernel that is launched on another stream is left out without a word."""
    if waits_for_the_gpu(step):
        return None
    expected, results = step(), list[Tensor]()
    replay = graphed(lambda: results.extend(step()), pool)
    for result in results:
        result.fill_(torch.nan)
    replay()
    return replay if worst_error(results, expected) <= TOLERANCE else None


def compare(shape: str, routing: str, forwards: dict[str, Forward], options: argparse.Namespace) -> dict[str, float]:
    """Prints a row for each contender, and returns their better times."""
    tokens, hidden, width, experts, k = SHAPES[shape]
    problem = make_problem(SHAPES[shape], ROUTINGS[routing])
    busiest = problem.expert_ids.flatten().bincount().max().item() * experts / (tokens * k)
    print(f"{shape}, {routing} routing (busiest expert {busiest:.1f}x the mean)")

    expected = problem.step(make_forward("reference"))
    notes = {name: check(name, forward, problem, expected) for name, forward in forwards.items() if name != FP8}
    del expected
    works: dict[str, Work] = {}
    if FP8 in forwards:
        casts, works["casts"] = keep_casts(problem)
        forwards = forwards | {FP8: make_forward(FP8, casts)}
        notes[FP8] = check(FP8, forwards[FP8], problem, problem.step(make_forward("reference+fp8")))

    pool = torch.cuda.graph_pool_handle()
    for name, forward in forwards.items():
        works[name] = step = functools.partial(problem.step, forward)
        if name not in options.no_graph and (replay := as_graph(step, pool)):
            works[f"{name}, graph"] = replay
    times, best = time_in_turns(works, options.rounds, options.calls), {}
    for name in forwards:
        ways = {way: times[key] for way, key in (("eager", name), ("graph", f"{name}, graph")) if key in times}
        share = times["casts"].median / CALLS_PER_CAST if name == FP8 else 0.0
        best[name], least, most = (each + share for each in min(ways.values()))
        rate = 18 * tokens * k * hidden * width / best[name] / 1e9
        parts = [f"{way} {timing.median:.2f}" for way, timing in ways.items()] + [f"weights +{share:.2f}"] * bool(share)
        print(f"  {name:19}{best[name]:6.2f} ms ({least:.2f}-{most:.2f}) {rate:4.0f} TFLOP/s  {notes[name]}", end="")
        print(f"  ({', '.join(parts)})", flush=True)
        if name in options.profile:
            print_kernels(works[name])
    return best


def summarize(ours: str, routing: str, times: dict[str, dict[str, float]]) -> None:
    """`times` has each shape's, by contender."""
    peers = {shape: [each[name] for name in PEERS if name in each] for shape, each in times.items()}
    ratios = {shape: min(peers[shape]) / each[ours] for shape, each in times.items() if peers[shape] and ours in each}
    if not ratios:
        return
    each = ", ".join(f"{shape} {ratio:.2f}x" for shape, ratio in ratios.items())
    mean = statistics.geometric_mean(ratios.values())
    print(f"{ours} against the fastest peer, {routing} routing: {each}; geometric mean {mean:.2f}x")
    if large := [shape for shape in LARGE if shape in ratios]:
        print(f"  over {', '.join(large)}: {statistics.geometric_mean(ratios[shape] for shape in large):.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--routings", nargs="+", choices=ROUTINGS, default=list(ROUTINGS))
    parser.add_argument("--backends", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--no-graph", nargs="+", choices=CONTENDERS, default=[], help="do not try them as CUDA graphs")
    parser.add_argument("--rounds", type=int, default=15, help="turns per backend; the median is reported")
    parser.add_argument("--calls", type=int, default=5, help="calls queued in each turn")
    parser.add_argument("--profile", nargs="+", choices=CONTENDERS, default=[], help="also print their kernels, in us")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA GPU.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {version('triton')}")

    for name, reason in (
        ("triton", triton_unsupported_reason(torch.device("cuda"))),
        (FP8, fp8_unsupported_reason(torch.device("cuda"))),
        ("sonicmoe", sonicmoe_unsupported_reason()),
    ):
        if reason and name in options.backends:
            print(f"Leaving out {name}: it {reason}")
            options.backends.remove(name)

    times: dict[str, dict[str, dict[str, float]]] = {routing: {} for routing in options.routings}
    for shape in options.shapes:
        forwards = {name: make_forward(name) for name in options.backends}
        for routing in options.routings:
            times[routing][shape] = compare(shape, routing, forwards, options)
    for ours in OURS:
        for routing in options.routings:
            summarize(ours, routing, times[routing])


if __name__ == "__main__":
    main()
