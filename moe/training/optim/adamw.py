"""AdamW on each rank's shards. One pass clips the gradient, updates the weight and rounds it into its kept copy."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from moe.config.optim import OptimConfig
from moe.internals import add_to_each
from moe.kernels.policy import PLAIN
from moe.parallel.dtensor import to_local
from moe.registry import register_optimizer


@register_optimizer("adamw", fused=True)
class AdamW(torch.optim.Optimizer):
    """Its state is fp32, and exists from the start."""

    # A run's `MixedPrecision` sets these three.
    dtype, kernels = torch.float32, PLAIN
    copies: Mapping[Tensor, Tensor] = MappingProxyType({})

    def __init__(self, groups: list[dict[str, Any]], config: OptimConfig) -> None:
        settings = {"betas": tuple(config.betas), "eps": config.eps, "weight_decay": config.weight_decay}
        super().__init__(groups, {"lr": config.lr, **settings})
        self.config = config
        self.divisor: Tensor | None = None
        self.skip: Tensor | None = None
        for group in self.param_groups:
            for weight in group["params"]:
                self.state[weight] = self.first_state(weight, group)

    def guard(self, divisor: Tensor, skip: Tensor) -> bool:
        """Has the next step divide the gradients as it reads them, and change no weight if `skip`. False if it cannot.

        Both stay on the device, which spares a host sync.
        """
        if divisor.device.type not in ("cpu", "cuda"):
            return False
        self.divisor, self.skip = divisor, skip.float()
        return True

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        work = [([each for each in group["params"] if each.grad is not None], group) for group in self.param_groups]
        work = [(weights, group) for weights, group in work if weights]
        self._scalars = self._count_step(work)
        for weights, group in work:
            self.update(weights, group)
            if not self.uses_kernels(weights[0]):  # which leaves the copies behind
                torch.autograd.graph.increment_version([weight for weight in weights if weight in self.copies])
        return loss

    def _count_step(self, work: Sequence[tuple[list[Tensor], dict[str, Any]]]) -> dict[Tensor, Tensor]:
        """The scalars of each weight that our kernel updates: for all groups at once, since launches cost the host."""
        by_betas: dict[tuple[float, ...], list[Tensor]] = defaultdict(list)
        for weights, group in work:
            if self.uses_kernels(weights[0]) and "step" in self.state[weights[0]]:
                by_betas[tuple(group["betas"])] += weights
        scalars: dict[Tensor, Tensor] = {}
        for betas, weights in by_betas.items():
            assert self.skip is not None
            steps = [self.state[weight]["step"] for weight in weights]
            add_to_each(steps, [1 - self.skip] * len(steps))
            taken = torch.stack(steps).double()
            corrections = [(1 - beta**taken).float() for beta in betas]
            rows = torch.stack(torch.broadcast_tensors(self.skip, self.divisor, *corrections), 1)
            scalars.update(zip(weights, rows, strict=True))
        return scalars

    def uses_kernels(self, weight: Tensor) -> bool:
        """Where there is no copy to write, PyTorch's own take fewer launches."""
        return weight in self.copies and self.divisor is not None and self.kernels.serves(weight)

    def first_state(self, weight: Tensor, group: dict[str, Any]) -> dict[str, Tensor]:
        step = torch.zeros((), dtype=torch.float32, device=weight.device)
        return {"step": step, "exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight)}

    def update(self, weights: Sequence[Any], group: dict[str, Any]) -> None:
        steps, means, squares = (
            [self.state[weight][key] for weight in weights] for key in ("step", "exp_avg", "exp_avg_sq")
        )
        if self.uses_kernels(weights[0]):
            from moe.kernels.step.adamw import update

            for weight, mean, square in zip(weights, means, squares, strict=True):
                update(weight, self.copies[weight], weight.grad, mean, square, self._scalars[weight], group)
            return
        adamw(
            params=[to_local(weight) for weight in weights],
            grads=[to_local(weight.grad).float() for weight in weights],
            exp_avgs=list(map(to_local, means)),
            exp_avg_sqs=list(map(to_local, squares)),
            max_exp_avg_sqs=[],
            state_steps=steps,
            fused=True,
            grad_scale=self.divisor,
            found_inf=self.skip,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )
