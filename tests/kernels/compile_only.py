"""Compiles kernels for a GPU that need not be there: python -m tests.kernels.compile_only 90 HOPPER

With the name of the experts' tilings, it prints the most shared memory that one of their products takes, in bytes.
With `routing` in its place, it prints the registers, spills and shared memory of the router's and the gate's kernels.
With `fp8` after the tilings, it prints those figures and the kinds of instruction of each FP8 kernel, as JSON.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch


def main(capability, subject, precision="bf16"):
    # The layer, with its backends and its router, must import on a machine without Triton.
    sys.modules["triton"] = None
    import moe.model.moe_layer  # noqa: F401

    del sys.modules["triton"]
    import triton
    from triton.backends.compiler import GPUTarget

    target, compiled, run = GPUTarget("cuda", int(capability), 32), {}, triton.JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )

    def compile_instead(kernel, *arguments, **options):
        if subject == "routing" or "num_stages" in options:
            binary = run(kernel, *arguments, **options | {"warmup": True})
            compiled[binary.hash] = binary

    triton.JITFunction.run = compile_instead
    if subject == "routing":
        _call_routing()
        for binary in compiled.values():
            print(f"{binary.name:24}", *_resources(binary, triton.knobs.nvidia.cuobjdump.path))
    elif precision == "fp8":
        _call_experts(subject, fp8=True)
        cuobjdump = triton.knobs.nvidia.cuobjdump.path
        print(json.dumps([_describe(each, cuobjdump) for each in compiled.values() if "e4m3" in each.asm["ptx"]]))
    else:
        _call_experts(subject)
        print(max(binary.metadata.shared for binary in compiled.values()))


def _call_experts(tilings, fp8=False):
    from moe.registry import BACKENDS
    from tests.experts.cases import apply_backend, make_problem
    from tests.kernels.checks import forced_tilings, kept_casts, solve_with

    # The down projection's sums are short, and those of the input's gradient are not.
    problem = make_problem(hidden=1024, width=1024 if fp8 else 512, fp8=fp8).to("cpu", torch.bfloat16)
    solve_with(tilings, problem)
    if fp8:
        kept_casts(problem)
        leaves = {name: tensor.requires_grad_() for name, tensor in problem.tensors.items()}
        sums = None, torch.zeros_like(leaves["down"])
        with forced_tilings(tilings + "_FP8"):
            apply_backend(BACKENDS["triton"], problem, leaves, gradient_sums=sums).backward(problem.upstream)


def _call_routing():
    from moe.kernels import policy
    from moe.kernels.router.dense_operators import fused_dense_routing
    from moe.registry import SCORES
    from tests.kernels import gate_checks, router_checks

    policy.runs_triton = lambda device: True
    gate_checks.solve(*gate_checks.make_problem("cpu", 4, 5120, 160))
    for score in SCORES:
        for experts, topk in ((160, {"k": 8}), (256, {"k": 8, "groups": 8, "keep_groups": 4})):
            case = router_checks.make_case("cpu", (1, 4), experts, topk, score=score)
            router_checks.solve(case)
            if "groups" not in topk:
                case.router.bias_statistic(case.logits, case.mask.flatten(), "quantile")
            rule = policy.kernel_rule(case.router.config, case.router.topk)
            fused_dense_routing(case.logits.requires_grad_(), None, rule)[0].sum().backward()


def _describe(binary, cuobjdump):
    figures = {name: int(value) for name, value in (each.split(":") for each in _resources(binary, cuobjdump))}
    instructions = re.findall(r"\b(?:wgmma|mma|ld|ldmatrix|st|cp|cvt)\.[\w.:]+", binary.asm["ptx"])
    return {"name": binary.name, **figures, "instructions": sorted(set(instructions))}


def _resources(binary, cuobjdump):
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary.asm["cubin"])
        file.flush()
        report = subprocess.check_output([cuobjdump, "-res-usage", file.name], text=True)
    return *re.findall(r"REG:\d+|STACK:\d+", report), f"SHARED:{binary.metadata.shared}"


if __name__ == "__main__":
    main(*sys.argv[1:])
