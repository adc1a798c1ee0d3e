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

    @property
    def factor(self) -> str | None:
        """Which of an adapter's two it is, "a" or "b". None for the model's own weights."""
        return getattr(self.owner, "factors", {}).get(self.name.rpartition(".")[2])


def with_role(role: str, module: M) -> M:
    vars(module)["role"] = role
    return module


def described_parameters(model: nn.Module) -> Iterator[Described]:
    for prefix, module, role in modules_with_roles(model):
        matrices = getattr(module, "matrices", {"weight": 1} if isinstance(module, nn.Linear | nn.Embedding) else {})
        for name, parameter in module.named_parameters(recurse=False):
            yield Described(prefix + name, parameter, role, matrices.get(name, 0), module)


def modules_with_roles(module: nn.Module, prefix: str = "", role: str = "") -> Iterator[tuple[str, nn.Module, str]]:
    """Each with the prefix of its tensors' names."""
    role = getattr(module, "role", role)
    yield prefix, module, role
    for name, child in module.named_children():
        yield from modules_with_roles(child, f"{prefix}{name}.", role)
