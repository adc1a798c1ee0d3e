"""Times the router and the gate, forward and backward, against PyTorch: python scripts/benchmark_router.py

Each result is first checked, the router's against plain PyTorch and the gate's against fp64. Each is timed twice:
launched from Python, which includes any wait for the host, and replayed as a CUDA graph.
"""

import argparse
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version

import torch
from benchmarking import Work, graphed, print_kernels, time_in_turns
from torch import Tensor

from moe import RouterConfig, TopKConfig
from moe.kernels.policy import KernelPolicy
from moe.routing.gate import Gate
from moe.routing.router import Router

ROUTERS = {  # B, S, E, selection
    "glm45": (8, 4096, 160, TopKConfig(k=8)),
    "deepseek_v3": (8, 4096, 256, TopKConfig(k=8, groups=8, keep_groups=4)),
}
GATES = {"gate": (16384, 5120, 160), "gate_2b": (16384, 1024, 160)}  # T, H, E
# The spread of a per-expert offset on unit normal logits. 0.5 gives the busiest expert about five times the mean load.
ROUTINGS = {"even": 0.0, "skewed": 0.5}
CONTENDERS = ("fused", "pytorch", "pytorch+compile", "fused+compile")
TOLERANCES = {torch.float32: 3e-5, torch.bfloat16: 3e-3}  # by relative norm
REROUTED = 1e-3  # the share of tokens that may choose otherwise, since rounding turns near-ties
DEVICE = "cuda"

Forward = Callable[..., tuple[Tensor, ...]]


@dataclass
class Problem:
    leaves: tuple[Tensor, ...]
    others: tuple[Tensor, ...]
    upstream: tuple[Tensor, ...]  # for the first few results

    def step(self, forward: Forward) -> tuple[Tensor, ...]:
        results = forward(*self.leaves, *self.others)
        return *results, *torch.autograd.grad(results[: len(self.upstream)], self.leaves, self.upstream)


def draw(*size: int) -> Tensor:
    return torch.randn(size, device=DEVICE)


def compiled_if_asked(contender: str, forward: Forward) -> Forward:
    return torch.compile(forward, fullgraph=True, dynamic=False) if contender.endswith("+compile") else forward


def make_router(contender: str, experts: int, topk: TopKConfig) -> Forward:
    config = RouterConfig(score="sigmoid", scale=2.5)
    router = Router(1, experts, config, topk).to(DEVICE)
    KernelPolicy(contender.startswith("fused")).apply_to(router)
    router.selection_bias.copy_(0.01 * torch.randn(experts, generator=torch.Generator().manual_seed(0)))

    def forward(logits: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
        _, ids, weights, stats = router.route(logits, mask)
        return weights, stats.score_sums, stats.z_sums, stats.top_score_sums, stats.counts, ids

    return compiled_if_asked(contender, forward)


def make_gate(contender: str, weight: torch.nn.Parameter) -> Forward:
    gate = Gate(weight.shape[1], weight.shape[0], bias=False)
    KernelPolicy(contender.startswith("fused")).apply_to(gate)
    gate.weight = weight
    return compiled_if_asked(contender, lambda hidden, _: (gate(hidden),))


def checked_errors(name: str, actual: tuple[Tensor, ...], expected: tuple[Tensor, ...]) -> list[float]:
    errors = []
    for index, (left, right) in enumerate(zip(actual, expected, strict=True)):
        errors.append(((left.double() - right.double()).norm() / right.double().norm()).item())
        if not errors[-1] <= TOLERANCES.get(left.dtype, 0):
            raise SystemExit(f"{name} differs from the reference by {errors[-1]:.1e} in result {index}.")
    return errors


def compare(
    problem: Problem, forwards: dict[str, Forward], check: Callable[[str, Forward], str], options: argparse.Namespace
) -> None:
    for name, forward in forwards.items():
        start = time.perf_counter()
        note = check(name, forward)
        print(f"  {name:16}{note}  checked in {time.perf_counter() - start:.1f} s", flush=True)

    steps: dict[str, Work] = {name: functools.partial(problem.step, forward) for name, forward in forwards.items()}
    for mode, works in (("launched", steps), ("as a graph", {name: graphed(step) for name, step in steps.items()})):
        times = time_in_turns(works, options.rounds, options.calls)
        for name, timing in times.items():
            ratio = f"  {timing.median / times['fused'].median:.2f}x fused's" if "fused" in times else ""
            figures = "{:6.0f} us ({:.0f}-{:.0f})".format(*(1000 * each for each in timing))
            print(f"  {mode:12}{name:16}{figures}{ratio}", flush=True)
    if options.profile in steps:
        print_kernels(steps[options.profile])


def compare_routers(shape: str, routing: str, forwards: dict[str, Forward], options: argparse.Namespace) -> None:
    batch, length, experts, topk = ROUTERS[shape]
    logits = (draw(batch * length, experts) + ROUTINGS[routing] * draw(experts)).requires_grad_()
    mask = torch.ones(batch, length, dtype=torch.bool, device=DEVICE)
    problem = Problem((logits,), (mask,), (draw(batch * length, topk.k), draw(batch, experts), 0.05 * draw(batch)))
    reference = make_router("pytorch", experts, topk)
    *_, counts, ids = reference(logits.detach(), mask)  # a living autograd graph would spoil the recording
    busiest = counts.sum(0).max().item() * experts / ids.numel()
    print(f"{shape} router, {len(ids)} x {experts}, {routing} (busiest expert {busiest:.1f}x the mean)", flush=True)

    def check(name: str, forward: Forward) -> str:
        same = (forward(logits, mask)[-1] == ids).all(1).view_as(mask)
        if (rerouted := int((~same).sum())) > REROUTED * len(ids):
            raise SystemExit(f"{name} routes {rerouted} tokens otherwise than the reference.")
        agreed = Problem(problem.leaves, (same,), problem.upstream)  # those few become padding
        errors = checked_errors(name, agreed.step(forward), agreed.step(reference))
        return f"error {max(errors):.1e}, {rerouted} tokens rerouted"

    compare(problem, forwards, check, options)


def compare_gates(shape: str, options: argparse.Namespace) -> None:
    tokens, width, experts = GATES[shape]
    print(f"{shape}, {tokens} x {width} x {experts}, bf16 input", flush=True)
    hidden, weight = draw(tokens, width).bfloat16(), torch.nn.Parameter(draw(experts, width) / width**0.5)
    grad = draw(tokens, experts)
    exact = Problem((hidden.double().requires_grad_(), weight.detach().double().requires_grad_()), (), (grad.double(),))
    expected = exact.step(lambda hidden, weight: (hidden @ weight.T,))
    problem = Problem((hidden.requires_grad_(), weight), (), (grad,))

    def check(name: str, forward: Forward) -> str:
        errors = checked_errors(name, problem.step(forward), expected)
        return "errors: logits {:.1e}, input's gradient {:.1e}, weight's gradient {:.1e}".format(*errors)

    compare(problem, {name: make_gate(name, weight) for name in options.contenders}, check, options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=[*ROUTERS, *GATES], default=[*ROUTERS, "gate"])
    parser.add_argument("--routings", nargs="+", choices=ROUTINGS, default=list(ROUTINGS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS[:3])
    parser.add_argument("--rounds", type=int, default=5, help="turns per contender; the median is reported")
    parser.add_argument("--calls", type=int, default=20, help="calls queued in each turn")
    parser.add_argument("--profile", choices=CONTENDERS, help="also print this contender's kernels, in us")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA GPU.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {version('triton')}", flush=True)

    # A model hands over to autograd's thread once for all its layers. Here that would be charged to every call.
    torch.autograd.set_multithreading_enabled(False)
    for shape in options.shapes:
        torch.manual_seed(0)
        torch.compiler.reset()
        if shape in GATES:
            compare_gates(shape, options)
            continue
        forwards = {name: make_router(name, *ROUTERS[shape][2:]) for name in options.contenders}
        for routing in options.routings:
            compare_routers(shape, routing, forwards, options)


if __name__ == "__main__":
    main()
