"""Causal attention by the optional `flash-attn-4` package, and when a run takes it."""

import importlib
from collections.abc import Callable

import torch
from torch import Tensor

from moe.config.schema import Config
from moe.errors import UserError
from moe.registry import BACKENDS

HEAD_SIZES = (64, 128)


@torch.compiler.disable  # it compiles its own kernels, in code that cannot be traced
def flash_attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """Each [B, S, heads, size]. There may be fewer heads of keys and values."""
    return _function()(query, key, value, softmax_scale=scale, causal=True)[0]


def choose_attention(config: Config, device: torch.device) -> str:
    """`backend.attention`, once the backend is known."""
    asked = config.backend.attention
    if asked == "auto":
        return "flash" if _is_faster(config) and not _unsupported_reason(config, device) else "sdpa"
    if asked == "flash" and (reason := _unsupported_reason(config, device)):
        raise UserError(f"backend.attention=flash cannot run: it {reason}\nbackend.attention=auto will run here.")
    return asked


def _function() -> Callable[..., tuple[Tensor, ...]]:
    """The `flash-attn` package may install a folder of this name too, without the function."""
    return importlib.import_module("flash_attn.cute").flash_attn_func


def _is_faster(config: Config) -> bool:
    """Where it was measured to be. It would break a compiled block in two, and an oracle takes no foreign kernel."""
    is_large = config.model.head_size == 128 and config.data.seq_len >= 4096
    return is_large and not config.model.compile and not BACKENDS[config.backend.name].oracle


def _unsupported_reason(config: Config, device: torch.device) -> str | None:
    model = config.model
    if model.kv_rank is not None or model.head_size not in HEAD_SIZES:
        return f"takes heads of {' or '.join(map(str, HEAD_SIZES))} values, and no latent attention."
    if config.data.document_mask or config.data.has_chats or model.attention_sinks:
        return "takes neither packed documents nor attention sinks."
    if not config.trainer.computes_in_bf16:
        return f"computes in bf16, and trainer.precision={config.trainer.precision}."
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device)[0] != 9:
        return "needs a Hopper GPU (H100, H200)."
    try:
        _function()
    except Exception as error:  # with a compiler of another version, any error can come out
        return f"needs the package flash-attn-4, as docs/backends.md installs it, and importing that gave {error!r}."
    return None
