"""What each parameter is for. Modules declare it, so that nothing is guessed from a name.

A module's `role` holds for all that is inside it, down to the next module that has one.
"""

from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from torch import nn

M = TypeVar("M", bound=nn.Module)


class Described(NamedTuple):
    name: str
    parameter: nn.Parameter
    role: str  # one of `moe.config.optim.ROLES`
    matrices: int  # how many it stacks along its rows; 0 for a bias or a norm's gain
    owner: nn.Module


def with_role(role: str, module: M) -> M:
    vars(module)["role"] = role
    return module


def described_parameters(module: nn.Module, prefix: str = "", role: str = "") -> Iterator[Described]:
    role = getattr(module, "role", role)
    matrices = {"weight": 1} if isinstance(module, nn.Linear | nn.Embedding) else getattr(module, "matrices", {})
    for name, parameter in module.named_parameters(recurse=False):
        yield Described(prefix + name, parameter, role, matrices.get(name, 0), module)
    for name, child in module.named_children():
        yield from described_parameters(child, f"{prefix}{name}.", role)
