"""The transform that gives a model its adapters."""

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe.config.lora import LoraConfig
from moe.errors import require
from moe.model.roles import Described, described_parameters, modules_with_roles, with_role


class AdaptedLinear(nn.Linear):
    lora_scale: float
    weight_lora_a: nn.Parameter
    weight_lora_b: nn.Parameter

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__(linear.in_features, linear.out_features, device="meta")
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, hidden: Tensor) -> Tensor:
        rows = hidden.flatten(0, -2)
        narrow = F.linear(rows, self.weight_lora_a)
        output = torch.addmm(super().forward(rows), narrow, self.weight_lora_b.T, alpha=self.lora_scale)
        return output.unflatten(0, hidden.shape[:-1])


def factor_names(matrix: str) -> tuple[str, str]:
    return f"{matrix}_lora_a", f"{matrix}_lora_b"


def add_adapters(model: nn.Module, config: LoraConfig) -> None:
    """To the matrices of `config.roles`, on the meta device. A single row, such as a gate's, is no matrix to factor."""
    matrices = [each for each in described_parameters(model) if each.matrices and each.parameter.shape[-2] > 1]
    adapted = [each for each in matrices if each.role in config.roles]
    require(adapted, f"lora.roles={config.roles} names no matrix that this model has. Add attention.")
    for role in sorted({*config.unfreeze} - {each.role for each in described_parameters(model)}):
        tied = " A tied head trains with lora.unfreeze=embedding." if role == "head" else ""
        warnings.warn(f"This model has no {role} of its own, so lora.unfreeze={role} does nothing.{tied}", stacklevel=1)
    for each in adapted:
        if isinstance(each.owner, nn.Linear):
            each = each._replace(owner=with_role(each.role, AdaptedLinear(each.owner)))
            model.set_submodule(each.name.rpartition(".")[0], each.owner)
        _add_factors(each, config.rank or 0)
        vars(each.owner)["lora_scale"] = config.scale


def _add_factors(matrix: Described, rank: int) -> None:
    owner, (*experts, outputs, inputs) = matrix.owner, matrix.parameter.shape
    a, b = factor_names(matrix.name.rpartition(".")[2])
    owner.register_parameter(a, nn.Parameter(matrix.parameter.new_empty(*experts, rank, inputs)))
    owner.register_parameter(b, nn.Parameter(matrix.parameter.new_empty(*experts, outputs, rank)))
    vars(owner)["matrices"] = {**getattr(owner, "matrices", {"weight": 1}), a: 1, b: matrix.matrices}
    vars(owner)["factors"] = {**getattr(owner, "factors", {}), a: "a", b: "b"}


def base_names(model: nn.Module, config: LoraConfig) -> set[str]:
    """Of the parameters and buffers that no step of a run with these adapters can change."""
    factors = {each.name for each in described_parameters(model) if each.factor}
    return {
        prefix + name
        for prefix, module, role in modules_with_roles(model)
        for name, _ in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        if role not in config.unfreeze
    } - factors
