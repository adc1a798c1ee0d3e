"""Compiles the experts' kernels for a GPU that need not be there: python -m tests.kernels.compile_only 90 HOPPER

Prints the most shared memory that one takes, in bytes.
"""

import sys
from types import SimpleNamespace

import torch


def main(capability, tilings):
    # The backend must import on a machine without Triton.
    sys.modules["triton"] = None
    import moe.experts.backends.triton  # noqa: F401

    del sys.modules["triton"]
    import triton
    from triton.backends.compiler import GPUTarget

    from tests.experts.cases import make_problem
    from tests.kernels.checks import solve_with

    target, sizes, run = GPUTarget("cuda", int(capability), 32), [], triton.JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )

    def compile_products(kernel, *arguments, **options):
        if "num_stages" in options:
            sizes.append(run(kernel, *arguments, **options | {"warmup": True}).metadata.shared)

    triton.JITFunction.run = compile_products
    solve_with(tilings, make_problem(hidden=1024, width=512).to("cpu", torch.bfloat16))
    print(max(sizes))


if __name__ == "__main__":
    main(*sys.argv[1:])
