"""The gated MLP of dense layers and shared experts."""

from torch import Tensor, nn

from moe.experts.activations import Activation


class MLP(nn.Module):
    def __init__(self, hidden: int, width: int, activation: Activation) -> None:
        super().__init__()
        self.activation = activation
        self.gate_proj = nn.Linear(hidden, width, bias=False)
        self.up_proj = nn.Linear(hidden, width, bias=False)
        self.down_proj = nn.Linear(width, hidden, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down_proj(self.activation(self.gate_proj(hidden), self.up_proj(hidden)))
