"""A model and its optimizer as the tensors of a checkpoint, under names that no layout changes."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from moe.errors import require
from moe.runs.checkpoint import TensorReader, load_checkpoint


def training_state(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    """The live tensors, so that loading into them restores the run. A number in the state is copied into one."""
    state = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
    for name, held, key in _entries(model, optimizer):
        value = held[key]
        require(
            isinstance(value, Tensor | int | float),
            f"The optimizer keeps a {type(value).__name__} as {name}, and a checkpoint holds only tensors and numbers.",
        )
        state[name] = torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    return state


def restore_training_state(path: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """A parameter that was frozen until now keeps the state of a first step."""
    if not optimizer.state:
        _create_state(model, optimizer)
    stored, state = TensorReader(path), training_state(model, optimizer)
    absent = {name for name, _, _ in _entries(model, optimizer) if stored.shape(name) is None}
    load_checkpoint(path, {name: tensor for name, tensor in state.items() if name not in absent})
    for name, held, key in _entries(model, optimizer):
        if not isinstance(held[key], Tensor):
            held[key] = state[name].item()


def _entries(model: nn.Module, optimizer: torch.optim.Optimizer) -> Iterator[tuple[str, dict[str, Any], str]]:
    for name, parameter in model.named_parameters():
        held = optimizer.state.get(parameter, {})
        yield from ((f"optim.{name}.{key}", held, key) for key, value in held.items() if value is not None)


def _create_state(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Most optimizers make theirs in their first step. Whatever this one does to the weights, loading undoes."""
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
    optimizer.step()
    optimizer.zero_grad()
