"""A model, its optimizer and the generators as the tensors of a checkpoint, under names that no layout changes."""

import pickle
from collections import OrderedDict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from moe.errors import UserError, require
from moe.parallel.collectives import rank
from moe.runs.checkpoint import load_checkpoint
from moe.runs.manifest import CALLBACKS

NOT_PLAIN = (
    "has a state_dict with more than tensors and plain values, which is all that a checkpoint may hold. "
    "Convert NumPy's numbers with float(), and a DTensor with .full_tensor()."
)


def weights_state(model: nn.Module, without: Collection[str] = ()) -> dict[str, Tensor]:
    return {f"model.{name}": tensor for name, tensor in model.state_dict().items() if name not in without}


def training_state(
    model: nn.Module, optimizer: torch.optim.Optimizer, without: Collection[str] = ()
) -> dict[str, Tensor]:
    """The live tensors, so that loading into them restores the run. A number in the state is copied into one."""
    state = weights_state(model, without)
    for name, held, key in _entries(model, optimizer):
        value = held[key]
        require(
            isinstance(value, Tensor | int | float),
            f"The optimizer keeps a {type(value).__name__} as {name}, and a checkpoint holds only tensors and numbers.",
        )
        state[name] = torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    return state


def random_state(device: torch.device) -> dict[str, Tensor]:
    """Of this rank's generators."""
    state = {f"rng.{rank()}.cpu": torch.get_rng_state()}
    if device.type != "cpu":
        state[f"rng.{rank()}.{device.type}"] = torch.get_device_module(device).get_rng_state(device)
    return state


def restore_state(
    path: Path, model: nn.Module, optimizer: torch.optim.Optimizer, device: torch.device, without: Collection[str] = ()
) -> None:
    """What the checkpoint lacks stays as it is: a thawed parameter's moments, and the generators of a new rank."""
    if not optimizer.state:
        _create_state(model, optimizer)
    state, generators = training_state(model, optimizer, without), random_state(device)
    load_checkpoint(path, state | generators, optional=("optim.", "rng."))
    for name, held, key in _entries(model, optimizer):
        if not isinstance(held[key], Tensor):
            held[key] = state[name].item()
    for name, tensor in generators.items():
        if name.endswith(".cpu"):
            torch.set_rng_state(tensor)
        else:
            torch.get_device_module(device).set_rng_state(tensor, device)


def is_plain(state: Any) -> bool:
    """Whether `read_callback_states` would give it back. A DTensor would come back as the first rank's shard."""
    if type(state) in (dict, OrderedDict):
        return all(map(is_plain, (*state, *state.values())))
    if type(state) in (list, tuple):
        return all(map(is_plain, state))
    return type(state) in (Tensor, nn.Parameter, int, float, bool, str, type(None))


def read_callback_states(path: Path) -> dict[str, Any]:
    """By each callback's `state_key`. They hold tensors and plain values only."""
    if not (path / CALLBACKS).is_file():
        return {}
    try:
        return torch.load(path / CALLBACKS, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(f"{path / CALLBACKS} holds more than tensors and plain values, and is not loaded.") from error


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
