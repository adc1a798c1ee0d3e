"""Finding SonicMoE, once, and fitting it for training."""

import functools
import importlib
import importlib.util
import os
import sys
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from moe.experts.permutation import sort_slots

HUB_REPO, HUB_VERSION = "kernels-community/sonic-moe", 4
# The package releases whose index buffers we know. Any other build is called through its public function alone.
_KNOWN_RELEASES = ("0.1.2.post1",)


class SonicUnavailable(Exception):
    """Says why, in words that follow "it"."""


@dataclass(frozen=True)
class SonicKernel:
    function: Any  # moe_general_routing_inputs
    activations: Any  # enums.ActivationType
    skips_orphans: bool  # slots at the end, with a token index past the last token, are not computed


@functools.cache
def load_sonic() -> SonicKernel:
    """The installed `sonicmoe` package, or else the Hub kernel. A copy named in `LOCAL_KERNELS` wins over both."""
    installed = HUB_REPO not in os.environ.get("LOCAL_KERNELS", "") and importlib.util.find_spec("sonicmoe")
    if not installed and not importlib.util.find_spec("kernels"):
        raise SonicUnavailable(
            "needs the `kernels` library or the `sonicmoe` package, and neither is installed. "
            "Install the project's `kernels` extra: pip install '.[kernels]'."
        )
    source = "the installed `sonicmoe` package" if installed else f"the Hub kernel {HUB_REPO}, version {HUB_VERSION}"
    try:
        if installed:
            module = importlib.import_module("sonicmoe")
        else:
            module = importlib.import_module("kernels").get_kernel(HUB_REPO, version=HUB_VERSION)
    except Exception as error:  # a download, a compiler stack and foreign code: any error can come out
        raise SonicUnavailable(f"could not load {source}: {type(error).__name__}: {error}") from error

    symbols = {
        "moe_general_routing_inputs": getattr(module, "moe_general_routing_inputs", None),
        "enums.ActivationType": getattr(getattr(module, "enums", None), "ActivationType", None),
    }
    if missing := [name for name, symbol in symbols.items() if symbol is None]:
        raise SonicUnavailable(f"needs {' and '.join(missing)}, which {source} lacks.")
    known = bool(installed) and getattr(module, "__version__", None) in _KNOWN_RELEASES
    if known:
        module.functional.general_routing_router_metadata_triton = _sort_slots_for_sonic
    _limit_tuning(module, "quack" if installed else module.__name__)
    function, activations = symbols.values()
    return SonicKernel(function, activations, skips_orphans=known)


def _limit_tuning(module: ModuleType, quack_root: str) -> None:
    """Left alone, SonicMoE tunes for minutes at the start, and again for every new number of rows."""
    for name, loaded in list(sys.modules.items()):
        if name.startswith(f"{quack_root}.") and name.endswith("quack.gemm_interface"):
            for tuner in ("gemm_tuned", "gemm_gated_tuned", "gemm_dgated_tuned"):
                if hasattr(loaded, tuner) and hasattr(loaded, "AutotuneConfig"):
                    getattr(loaded, tuner).configs = [loaded.AutotuneConfig(config=None)]  # QuACK's default tile

    for file, kernel, tile in (
        ("reduction_over_k_gather", "token_gather_sum_kernel", {"BLOCK_K": 4, "BLOCK_H": 1024}),
        ("backward", "db1_kernel", {"BLOCK_TK": 32, "BLOCK_I": 256}),
        ("backward", "db2_and_ds_kernel", {"BLOCK_TK": 8}),
    ):
        autotuner: Any = getattr(sys.modules.get(f"{module.__name__}.functional.{file}"), kernel, None)
        if matches := [config for config in getattr(autotuner, "configs", ()) if config.kwargs == tile]:
            autotuner.configs = matches[:1]


def _sort_slots_for_sonic(
    tokens: Tensor,
    expert_ids: Tensor,
    num_tokens: int,
    num_experts: int,
    counts: Tensor,
    expert_offsets: Tensor,
    row_tokens: Tensor,
    row_slots: Tensor,
    slot_rows: Tensor,
    token_offsets: Tensor,
) -> None:
    """Fills SonicMoE's index buffers in place of its own routine, and leaves orphaned slots out of every group.

    Its own stretches the last expert over all the rows, and compiles again as the number of slots changes.
    """
    order = sort_slots(expert_ids.masked_fill(tokens >= num_tokens, num_experts)[:, None], num_experts)
    expert_offsets[:1].zero_()
    expert_offsets[1:].copy_(order.ends)
    counts.copy_(expert_offsets.diff())
    row_tokens.copy_(tokens[order.slots].clamp(max=num_tokens - 1))
    row_slots.copy_(order.slots)
    slot_rows.copy_(order.rows.flatten())
    token_offsets.copy_(
        torch.searchsorted(tokens, torch.arange(num_tokens + 1, dtype=tokens.dtype, device=tokens.device))
    )
