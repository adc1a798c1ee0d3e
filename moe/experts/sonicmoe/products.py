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
    pingpong: bool  # two groups of warps take turns, so that one multiplies while the other finishes a tile
    cluster_m: int = 2
    cluster_n: int = 1


class Tiles(NamedTuple):
    up: Tile
    down: Tile
    back: Tile  # through the down projection and the activation
    hidden_gradient: Tile
    gate_up_gradient: Tile
    down_gradient: Tile


HOPPER = Tiles(*[Tile(128, 192, True)] * 6)


class Products:
    """For one routing: expert e has the rows from `offsets[e]` to `offsets[e + 1]`, and row r holds `tokens[r]`."""

    def __init__(self, quack: Any, offsets: Tensor, tokens: Tensor, activation: str, interleaved: bool) -> None:
        self._quack, self._offsets, self._tokens = quack, offsets, tokens
        self._activation, self._interleaved = activation, interleaved

    def up(self, hidden: Tensor, gate_up: Tensor, bias: Tensor | None, pre_activation: Tensor) -> Tensor:
        """Fills `pre_activation` [R, 2I] from the tokens [T, H], and returns its activation [R, I]."""
        inner = hidden.new_empty(len(pre_activation), pre_activation.shape[1] // 2)
        self._product("gemm_gated", "up")(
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
        self._product("gemm", "down")(inner, down.mT, rows, cu_seqlens_m=self._offsets)
        return rows

    def back(self, grad: Tensor, down: Tensor, pre_activation: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        """From the output's gradient [T, H] and the rows' routing weights [R]: the pre-activation's gradient [R, 2I],
        the weighted activation [R, I], and the weights' gradient [R].
        """
        grad_pre_activation, weighted = torch.empty_like(pre_activation), grad.new_empty(len(weights), down.shape[2])
        result = self._product("gemm_dgated", "back")(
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
        return grad_pre_activation, weighted, result if isinstance(result, Tensor) else result[-1]

    def hidden_gradient(self, grad_pre_activation: Tensor, gate_up: Tensor) -> Tensor:
        """[R, 2I] -> [R, H]"""
        rows = gate_up.new_empty(len(grad_pre_activation), gate_up.shape[2])
        self._product("gemm", "hidden_gradient")(
            grad_pre_activation, gate_up, rows, cu_seqlens_m=self._offsets, concat_layout=self._halved("B")
        )
        return rows

    def gate_up_gradient(self, result: Tensor, hidden: Tensor, grad_pre_activation: Tensor, add: bool) -> None:
        """Fills, or adds to, `result` [E, 2I, H]."""
        self._product("gemm", "gate_up_gradient")(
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
        self._product("gemm", "down_gradient")(
            grad.T, weighted, result, cu_seqlens_k=self._offsets, A_idx=self._tokens, add_to_output=add
        )

    def _halved(self, *operands: str) -> tuple[str, ...] | None:
        """Names the operands that hold all their gate rows first."""
        return None if self._interleaved else operands

    def _product(self, kernel: str, role: str) -> Callable[..., Any]:
        return _with_tile(self._quack, kernel, getattr(HOPPER, role), self._offsets.device)


@functools.cache
def _with_tile(quack: ModuleType, kernel: str, tile: Tile, device: torch.device) -> Callable[..., Any]:
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] != 9:
        config = quack.default_config(device)
    else:
        config = quack.GemmConfig(**tile._asdict(), is_dynamic_persistent=False)
    # The function inside the tuner takes a tile. From QuACK 0.6.2 the gated products take one themselves.
    tuner = getattr(quack, f"{kernel}_tuned", None)
    return functools.partial(tuner.fn if tuner else getattr(quack, kernel), config=config, dynamic_scheduler=False)
