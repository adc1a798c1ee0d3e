"""A block whose logits all tie, and are disturbed in its recomputation alone."""

import itertools

import torch
from torch import Tensor

from moe import MoEConfig, RouterConfig, TopKConfig
from moe.config.layer import BackendConfig
from moe.config.model import Architecture, ModelConfig
from moe.model.attention.rotary import rotary_table
from moe.model.block import Block
from moe.model.initialization import initialize
from tests.support import assert_close

_calls = itertools.count()


@torch.library.custom_op("tests::noisy_after_first_call", mutates_args=())
def _noisy(logits: Tensor) -> Tensor:
    """An operator, so that a compiled backward pass calls it too."""
    return logits + 1e-6 * torch.randn_like(logits) * (next(_calls) > 0)


_noisy.register_fake(torch.empty_like)
_noisy.register_autograd(lambda ctx, grad: grad)


def check_recomputation(device, backend, **moe):
    """`backend` is torch.compile's, or None."""
    hidden, upstream = torch.randn(2, 1, 8, 32, device=device)

    def gradients(recompute):
        global _calls
        model = ModelConfig(hidden=32, layers=1, expert_width=16, heads=2, recompute=recompute)
        parts = {"moe": MoEConfig(num_experts=4, **moe), "router": RouterConfig(), "topk": TopKConfig(k=2)}
        block = Block(Architecture(model=model, **parts, backend=BackendConfig(name="auto")), 0).to(device)
        initialize(block, 0, 0.2)
        torch.nn.init.zeros_(block.mlp.router.gate.weight)
        block.mlp.router.gate.register_forward_hook(lambda gate, inputs, logits: _noisy(logits))
        if recompute and backend:
            torch.compiler.reset()
            block.compile(backend=backend, fullgraph=True)
        _calls, leaf = itertools.count(), hidden.clone().requires_grad_()
        output, stats = block(leaf, rotary_table(model, torch.arange(8, device=device)[None]), None)
        ((output * upstream).sum() + stats.aux_loss()).backward()
        assert next(_calls) == 1 + recompute
        return {"hidden": leaf.grad} | {name: each.grad for name, each in block.named_parameters()}

    assert_close(gradients(True), gradients(False))
