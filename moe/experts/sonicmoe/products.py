"""SonicMoE's grouped matrix products, each called with a fixed tile, so that nothing is tuned.

R rows are sorted by expert. Rows past the last expert's are neither computed nor written. A pre-activation and its
gradient always have gate and up columns in turn, whatever the layout of the weights.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Tile(NamedTuple):
    """The fields of QuACK's `GemmConfig` that we set."""

    tile_m: int
    tile_n: int
    pingpong: bool = False  # two groups of warps take turns: one multiplies while the other finishes a tile
    cluster_m: int = 2
    cluster_n: int = 1


# For Hopper. Each was the fastest, or near it, at four shapes from H 1024 and I 384 to H 4096 and I 1536.
_UP = Tile(128, 256)
_DOWN = Tile(192, 128, pingpong=True, cluster_m=1, cluster_n=2)
_BACK = Tile(128, 256)
_NARROW_BACK = Tile(128, 128, pingpong=True)  # where I would leave much of the last 256 columns empty
_HIDDEN_GRADIENT = Tile(128, 256, cluster_m=1, cluster_n=2)
_GATE_UP_GRADIENT = Tile(128, 256)
_DOWN_GRADIENT = Tile(256, 192)


class Products:
    """For one routing: expert e has the rows from `offsets[e]` to `offsets[e + 1]`, and row r holds `tokens[r]`."""

    def __init__(self, quack: Any, offsets: Tensor, tokens: Tensor, activation: str, interleaved: bool) -> None:
        self._quack, self._offsets, self._tokens = quack, offsets, tokens
        self._activation, self._interleaved = activation, interleaved

    def up(self, hidden: Tensor, gate_up: Tensor, bias: Tensor | None, pre_activation: Tensor) -> Tensor:
        """Fills `pre_activation` [R, 2I] from the tokens [T, H], and returns its activation [R, I]."""
        inner = hidden.new_empty(len(pre_activation), pre_activation.shape[1] // 2)
        self._product("gemm_gated", _UP)(
            hidden,
            gate_up.mT,
            preact_out=pre_activation,
            postact_out=inner,
            bias=bias,
            activation=self._activation,
            cu_seqlens_m=self._offsets,
            A_idx=self._tokens,
            concat_layout=self._halved("B") if bias is None else self._halved("B", "bias"),
        )
        return inner

    def down(self, inner: Tensor, down: Tensor) -> Tensor:
        """[R, I] -> [R, H]"""
        rows = inner.new_empty(len(inner), down.shape[1])
        self._product("gemm", _DOWN)(inner, down.mT, rows, cu_seqlens_m=self._offsets)
        return rows

    def back(self, grad: Tensor, down: Tensor, pre_activation: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        """From the output's gradient [T, H] and the rows' routing weights [R]: the pre-activation's gradient [R, 2I],
        the weighted activation [R, I], and the weights' gradient [R].
        """
        width = down.shape[2]
        grad_pre_activation, weighted = torch.empty_like(pre_activation), grad.new_empty(len(weights), width)
        result = self._product("gemm_dgated", _NARROW_BACK if width <= 128 or 256 < width <= 384 else _BACK)(
            grad,
            down,
            PreAct=pre_activation,
            dx_out=grad_pre_activation,
            postact_out=weighted,
            colvec_scale=weights,
            colvec_reduce=True,
            activation=self._activation,
            cu_seqlens_m=self._offsets,
            A_idx=self._tokens,
        )
        # From QuACK 0.6.2 it returns its two buffers as well.
        return grad_pre_activation, weighted, result if isinstance(result, Tensor) else result[-1]

    def hidden_gradient(self, grad_pre_activation: Tensor, gate_up: Tensor) -> Tensor:
        """[R, 2I] -> [R, H]"""
        rows = gate_up.new_empty(len(grad_pre_activation), gate_up.shape[2])
        self._product("gemm", _HIDDEN_GRADIENT)(
            grad_pre_activation, gate_up, rows, cu_seqlens_m=self._offsets, concat_layout=self._halved("B")
        )
        return rows

    def gate_up_gradient(self, result: Tensor, hidden: Tensor, grad_pre_activation: Tensor, add: bool) -> None:
        """Fills, or adds to, `result` [E, 2I, H]."""
        self._product("gemm", _GATE_UP_GRADIENT)(
            hidden.T,
            grad_pre_activation,
            result.mT,
            cu_seqlens_k=self._offsets,
            A_idx=self._tokens,
            add_to_output=add,
            concat_layout=self._halved("out"),
        )

    def down_gradient(self, result: Tensor, grad: Tensor, weighted: Tensor, add: bool) -> None:
        """Fills, or adds to, `result` [E, H, I]."""
        self._product("gemm", _DOWN_GRADIENT)(
            grad.T, weighted, result, cu_seqlens_k=self._offsets, A_idx=self._tokens, add_to_output=add
        )

    def _halved(self, *operands: str) -> tuple[str, ...] | None:
        """Names the operands that hold all their gate rows first."""
        return None if self._interleaved else operands

    def _product(self, kernel: str, tile: Tile) -> Callable[..., Any]:
        return _with_tile(self._quack, kernel, tile, self._offsets.device)


@functools.cache
def _with_tile(quack: ModuleType, kernel: str, tile: Tile, device: torch.device) -> Callable[..., Any]:
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] != 9:
        config = quack.default_config(device)
    else:
        config = quack.GemmConfig(**tile._asdict(), is_dynamic_persistent=False)
    # The function inside the tuner takes a tile. From QuACK 0.6.2 the gated products take one themselves.
    tuner = getattr(quack, f"{kernel}_tuned", None)
    return functools.partial(tuner.fn if tuner else getattr(quack, kernel), config=config, dynamic_scheduler=False)
