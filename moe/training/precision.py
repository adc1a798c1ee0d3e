"""One policy for master weights, compute copies and gradient sums, whatever the backend, optimizer and layout.

The model's parameters are the fp32 masters, which optimizers and checkpoints see. In bf16 it computes with copies of
them: FSDP2 makes those as it gathers, and on one device they are kept from step to step. Autocast would cast every
weight for every micro-batch, and cast its gradient back before adding it to the sum. FP8 is the same, and its
casts are made from those copies.

The weights under LoRA's adapters never change, so they have no master, and are held once in their compute dtype.
"""

import contextlib
import functools
from collections.abc import Collection, Iterator

import torch
from torch import Tensor, nn

from moe.config.schema import Config
from moe.experts.fp8.keeping import KeptCasts
from moe.experts.module import Experts
from moe.internals import own_parameters, version, zero_each
from moe.kernels.policy import policy_for
from moe.model.roles import described_parameters
from moe.parallel.keeping import move_gradient

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp8": torch.bfloat16}  # FP8 is cast from bf16, for products


def foreign_callbacks(config: Config) -> list[str]:
    """The names of those that are not Lightning's own, and so may hook or change anything in the model."""
    targets = {name: callback["_target_"] for name, callback in config.callbacks.items() if callback is not None}
    return [name for name, target in targets.items() if not target.startswith("lightning.")]


class MixedPrecision:
    """On one device no tensor of it is ever replaced, so that a CUDA graph may hold their addresses."""

    def __init__(self, config: Config) -> None:
        """`config` has no `auto` left."""
        self.dtype, self.kernels = DTYPES[config.trainer.precision], policy_for(config.backend.name)
        self._sum_dtype, self._sharded = DTYPES[config.trainer.grad_precision], config.layout.sharded
        self.copies: dict[Tensor, nn.Parameter] = {}  # by master
        self._sums: dict[Tensor, Tensor] = {}  # each is its master's `grad`
        self._versions: dict[Tensor, int] = {}  # of each master when its copy was made
        self._places: list[tuple[nn.Module, str, nn.Parameter]] = []
        self._masters: list[nn.Parameter] = []
        self._experts: list[Experts] = []
        self._casts = KeptCasts()
        self._installed = False
        self._always_refresh = bool(foreign_callbacks(config))  # a write through `.data` leaves the version alone

    def compute_dtype(self, role: str) -> torch.dtype:
        """bf16 logits would change which experts win."""
        return torch.float32 if role == "router" else self.dtype

    def sum_dtype(self, role: str) -> torch.dtype:
        return torch.float32 if role == "router" else self._sum_dtype

    def keeps_copy(self, role: str) -> bool:
        return not self._sharded and self.compute_dtype(role) != torch.float32

    def narrow(self, outline: nn.Module, names: Collection[str]) -> None:
        """Gives the named parameters of a meta model the dtype that they compute in."""
        for name, parameter, role, _, owner in list(described_parameters(outline)):
            if name in names:
                narrowed = nn.Parameter(parameter.detach().to(self.compute_dtype(role)), requires_grad=False)
                owner.register_parameter(name.rpartition(".")[2], narrowed)

    def attach(self, model: nn.Module) -> None:
        """Allocates the copies and the sums of a model that is on its device. A frozen parameter gets no sum."""
        self._masters = list(model.parameters())
        if self._sharded:
            return
        self._experts = [module for module in model.modules() if isinstance(module, Experts)]
        self._casts = KeptCasts(model.modules())
        for name, master, role, _, owner in described_parameters(model):
            if master.requires_grad:
                master.grad_dtype = self.sum_dtype(role)
                self._sums[master] = torch.zeros_like(master, dtype=master.grad_dtype)
            if self.keeps_copy(role) and master.dtype != self.dtype:
                copy = nn.Parameter(torch.empty_like(master, dtype=self.dtype), master.requires_grad)
                if master.requires_grad:
                    hook = functools.partial(move_gradient, self.kernels, self._sums[master])
                    copy.register_post_accumulate_grad_hook(hook)
                self.copies[master] = copy
                self._places.append((owner, name.rpartition(".")[2], master))

    def zero_gradients(self) -> None:
        """In place of `zero_grad`, before every step."""
        for master in self._masters:
            master.grad = self._sums.get(master)
        if self._sums:
            zero_each(list(self._sums.values()))

    def release(self) -> None:
        self.copies.clear()
        self._sums.clear()
        self._casts = KeptCasts()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Has the model compute with the copies, and its experts add to the sums. It may be nested.

        A copy is made anew if its master has changed. An optimizer that writes both leaves the master's version alone.
        """
        if self._installed:
            yield
            return
        for experts in self._experts:
            experts.gradient_sums = (self._sums.get(experts.gate_up_proj), self._sums.get(experts.down_proj))
        for owner, name, master in self._places:
            if self._always_refresh or self._versions.get(master) != version(master):
                self._versions[master] = version(master)
                self.copies[master].detach().copy_(master.detach())
            own_parameters(owner)[name] = self.copies[master]
        self._installed = True
        try:
            with self._casts.installed():
                yield
        finally:
            self._installed = False
            for owner, name, master in self._places:
                own_parameters(owner)[name] = master
            for experts in self._experts:
                experts.gradient_sums = (None, None)
