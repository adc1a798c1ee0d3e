"""A process in which Triton interprets its kernels on the CPU. It reads that setting once, when it is imported."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock


def start_interpreter():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_prepare)


def _prepare():
    os.environ.update(TRITON_INTERPRET="1", OMP_NUM_THREADS="1")
    import torch

    torch.use_deterministic_algorithms(True)  # `torch.empty` now hands out NaN, and integers far out of range


def seeded(function, *arguments):
    import torch

    torch.manual_seed(0)
    return function(*arguments)


def fusing_on_cpu(function):
    """Calls it with the policy's kernels on, and with the interpreter's bf16 and FP8 mended to be a GPU's."""
    import numpy as np
    import torch
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    dot, narrow = InterpreterBuilder.create_dot, InterpreterBuilder.create_fp_trunc

    def widened(handle):  # the interpreter holds bf16 as uint16 and would multiply those integers, and knows no FP8 NaN
        if handle.dtype == tl.float8e4nv:
            return TensorHandle(torch.tensor(handle.data).view(torch.float8_e4m3fn).float().numpy(), tl.float32)
        return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def dot_in_fp32(builder, left, right, *others):
        return dot(builder, widened(left), widened(right), *others)

    def rounded(builder, source, target):  # the interpreter would truncate
        if target.scalar != tl.bfloat16:
            return narrow(builder, source, target)
        return TensorHandle(torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    def with_fp8(builder, source, target, mode):  # as `cvt.rn.satfinite`; the interpreter loses a mantissa's carry
        if (source.dtype, target.scalar) == (tl.float8e4nv, tl.float16):
            return TensorHandle(widened(source).data.astype(np.float16), tl.float16)
        assert source.dtype in (tl.float32, tl.float16) and target.scalar == tl.float8e4nv
        values = torch.tensor(source.data).clamp(-448, 448).to(torch.float8_e4m3fn)
        return TensorHandle(values.view(torch.uint8).numpy(), tl.float8e4nv)

    mended = {"create_dot": dot_in_fp32, "create_fp_trunc": rounded, "create_fp_to_fp": with_fp8}
    with (
        mock.patch.multiple("moe.kernels.policy", runs_triton=lambda device: True, runs_fp8=lambda device: True),
        mock.patch("moe.experts.triton.fp8_unsupported_reason", return_value=None),
        mock.patch.multiple(InterpreterBuilder, **mended),
        np.errstate(all="ignore"),  # infinities are part of the arithmetic
    ):
        return function()
