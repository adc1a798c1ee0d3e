"""The gate's forward product on an Ascend NPU, as a PyPTO kernel. T tokens, H hidden size, E experts."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_TILE_TOKENS = 128
# Cube tiles as [L0, L1]. In fp32 each operand's tile fills at most half of its 64 KiB L0 buffer, so that the next
# one can load while this one multiplies.
_CUBE_M = [_TILE_TOKENS, _TILE_TOKENS]
_CUBE_K = [64, 256]
_CUBE_N = [64, 64]
_FRACTAL_NZ = 29  # torch_npu's number for the blocked storage format
_TOLERANCE = 1e-4  # on logits of unit variance: above fp32's rounding, below TF32's
_REMEDY = "Or use the matmul gate, which needs no PyPTO."


class PyPTOError(RuntimeError):
    """The kernel cannot run here, or computes the wrong thing. The message has the remedy."""


def build_kernel(hidden_size: int, num_experts: int, run_mode: str = "NPU") -> Callable[[Tensor, Tensor, Tensor], None]:
    """`kernel(hidden, weight, out)` for any T. It compiles at its first call; "SIM" compiles but computes nothing."""
    try:
        import pypto
    except (ImportError, OSError) as error:
        raise PyPTOError(f"PyPTO cannot be imported ({error}). Run `pip install pypto==0.2.0`. {_REMEDY}") from error

    # Left to choose its own mode, PyPTO falls back to simulation without a word.
    @pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode[run_mode]})
    def gate_product(  # type: ignore[no-untyped-def]
        hidden: pypto.Tensor([pypto.DYNAMIC, hidden_size], pypto.DT_FP32),  # type: ignore[valid-type]
        weight: pypto.Tensor([num_experts, hidden_size], pypto.DT_FP32),  # type: ignore[valid-type]
        out: pypto.Tensor([pypto.DYNAMIC, num_experts], pypto.DT_FP32),  # type: ignore[valid-type]
    ):  # PyPTO refuses a return annotation, even None
        pypto.set_cube_tile_shapes(_CUBE_M, _CUBE_K, _CUBE_N)
        tokens = hidden.shape[0]
        for tile in pypto.loop((tokens + _TILE_TOKENS - 1) // _TILE_TOKENS, name="token_tiles", idx_name="tile"):
            first = tile * _TILE_TOKENS
            # The product inherits the valid shape, so the last tile neither reads nor writes past row T.
            present = (tokens - first).min(_TILE_TOKENS)
            rows = pypto.view(hidden, [_TILE_TOKENS, hidden_size], [first, 0], valid_shape=[present, hidden_size])
            pypto.assemble(pypto.matmul(rows, weight, pypto.DT_FP32, b_trans=True), [first, 0], out)

    return gate_product


_cached_kernel = functools.cache(build_kernel)


def _require_hardware(device: torch.device) -> None:
    if not os.environ.get("ASCEND_HOME_PATH"):
        raise PyPTOError(
            "ASCEND_HOME_PATH is not set, so PyPTO has only its simulation mode, which leaves the logits unwritten. "
            f"Source CANN's set_env.sh before starting. {_REMEDY}"
        )
    if device.type != "npu":
        raise PyPTOError(f"The PyPTO gate cannot run on {device.type}. Run on an Ascend NPU. {_REMEDY}")


def _launch(hidden: Tensor, weight: Tensor, out: Tensor) -> None:
    import torch_npu

    if any(torch_npu.get_npu_format(tensor) == _FRACTAL_NZ for tensor in (hidden, weight, out)):
        raise PyPTOError(
            "The PyPTO gate reads and writes the ND format, but got a FRACTAL_NZ tensor. "
            f"Set torch.npu.config.allow_internal_format = False. {_REMEDY}"
        )
    # PyPTO launches on the current device's stream, wherever the tensors are.
    with torch_npu.npu.device(hidden.device):
        _cached_kernel(weight.shape[1], weight.shape[0])(hidden, weight, out)


def _validate(hidden: Tensor, weight: Tensor, out: Tensor) -> None:
    """PyPTO takes bare pointers, and compares them with the kernel's annotations only in a debug mode."""
    tensors = (hidden, weight, out)
    if (
        any(tensor.dim() != 2 or tensor.dtype != torch.float32 or tensor.device != out.device for tensor in tensors)
        or hidden.shape[1] != weight.shape[1]
        or out.shape != (hidden.shape[0], weight.shape[0])
    ):
        got = ", ".join(f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}" for tensor in tensors)
        raise ValueError(f"The gate needs fp32 hidden [T, H], weight [E, H] and out [T, E] on one device; got {got}.")
    if not out.is_contiguous():
        raise ValueError(f"The gate needs a contiguous out; got strides {out.stride()}.")


@torch.library.custom_op("moe::pypto_gate_out", mutates_args=("out",))
def gate_logits_out(hidden: Tensor, weight: Tensor, out: Tensor) -> None:
    """Writes `hidden @ weight.T` to the caller's `out` [T, E], whose address an NPU graph can replay. No backward."""
    _validate(hidden, weight, out)
    _require_hardware(hidden.device)
    if out.numel():  # PyPTO cannot view an empty tensor
        _launch(hidden.contiguous(), weight.contiguous(), out)


@torch.library.custom_op("moe::pypto_gate", mutates_args=())
def gate_logits(hidden: Tensor, weight: Tensor) -> Tensor:
    """fp32 `hidden` [T, H] and `weight` [E, H] -> logits [T, E]. Differentiable."""
    out = _empty_logits(hidden, weight)
    gate_logits_out(hidden, weight, out)
    return out


def _empty_logits(hidden: Tensor, weight: Tensor) -> Tensor:
    return hidden.new_empty(hidden.shape[0], weight.shape[0])


def _save_inputs(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    hidden, weight = ctx.saved_tensors
    for_hidden, for_weight = ctx.needs_input_grad
    with torch.autocast(grad.device.type, enabled=False):
        return grad @ weight if for_hidden else None, grad.T @ hidden if for_weight else None


gate_logits.register_fake(_empty_logits)
gate_logits.register_autograd(_backward, setup_context=_save_inputs)


def check(hidden_size: int, num_experts: int, device: torch.device) -> None:
    """Compiles the kernel and compares it with matmul, or raises PyPTOError. Leaves the global RNG state alone."""
    _require_hardware(device)
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(num_experts, hidden_size, generator=generator) / hidden_size**0.5
    for tokens in (2 * _TILE_TOKENS + 3, _TILE_TOKENS, 1):
        hidden = torch.randn(tokens, hidden_size, generator=generator)
        # NaN shows what was not written, and the spare rows show what should not have been.
        buffer = torch.full((tokens + _TILE_TOKENS, num_experts), torch.nan, device=device)
        subject = f"The PyPTO gate, on [{tokens}, {hidden_size}] tokens and {num_experts} experts,"
        remedy = f"Check that this PyPTO release supports your CANN release. {_REMEDY}"
        try:
            gate_logits_out(hidden.to(device), weight.to(device), buffer[:tokens])
            logits, spare = buffer.cpu().split([tokens, _TILE_TOKENS])
        except PyPTOError:
            raise
        except Exception as error:  # PyPTO's parser, compiler and runtime share no narrower class
            raise PyPTOError(f"{subject} failed: {error}\n{remedy}") from error
        if logits.isnan().any():
            raise PyPTOError(f"{subject} left logits unwritten, as PyPTO's simulation mode does. {remedy}")
        if not spare.isnan().all():
            raise PyPTOError(f"{subject} wrote past the end of its output. {remedy}")
        difference = (logits - hidden.double() @ weight.double().T).abs().max().item()
        if difference > _TOLERANCE:
            raise PyPTOError(f"{subject} differs from matmul by {difference:.1e} (limit {_TOLERANCE:.0e}). {remedy}")
