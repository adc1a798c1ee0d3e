"""The callbacks that the user's own command and recipes name. A stored config never gets here."""

import io
import pickle
import pkgutil
from typing import Any

import torch
from lightning import Callback
from lightning.pytorch import callbacks as stock

from moe.errors import UserError, require

_OUR_WORK = {
    stock.Checkpoint: "writes Lightning's checkpoints. Use trainer.checkpoint_every and trainer.keep_best",
    stock.ProgressBar: "is a second progress bar. Remove it",
    stock.ModelSummary: "is a model summary. Use `moe plan`",
    stock.GradientAccumulationScheduler: "changes Lightning's accumulation. Use data.global_batch and data.micro_batch",
    stock.BaseFinetuning: "freezes weights after the step is set up. Use optim.freeze",
    stock.StochasticWeightAveraging: "counts in epochs, and a run is one epoch. Remove it",
}


def build_callbacks(configs: dict[str, Any]) -> list[Callback]:
    callbacks = [_build(name, config) for name, config in configs.items() if config is not None]
    keys = [callback.state_key for callback in callbacks if callback.state_dict()]
    require(
        len(set(keys)) == len(keys),
        "Two of the callbacks would save their state under one name. Give each its own `state_key`.",
    )
    return callbacks


def _build(name: str, config: dict[str, Any]) -> Callback:
    named = f"callbacks.{name} ({config['_target_']})"
    try:
        callback = _instantiate(config)
    except Exception as error:  # foreign code: any error can come out
        cause = f"{type(error).__name__}: {error}"
        raise UserError(
            f"{named} cannot be made: {cause}\nCheck its name and arguments. A file of your own needs plugins=[FILE]."
        ) from error
    require(isinstance(callback, Callback), f"{named} must be a subclass of lightning.Callback.")
    for kind, reason in _OUR_WORK.items():
        require(not isinstance(callback, kind), f"{named} is not supported: it {reason}.")
    require(
        _can_be_stored(callback.state_dict()),
        f"{named} has a state_dict with more than tensors and plain values, which is all that a checkpoint may hold.",
    )
    return callback


def _instantiate(value: Any) -> Any:
    """Not Hydra's, which would interpolate the text that composing has already resolved."""
    if not isinstance(value, dict):
        return [_instantiate(each) for each in value] if isinstance(value, list) else value
    arguments = {key: _instantiate(each) for key, each in value.items() if key != "_target_"}
    return pkgutil.resolve_name(value["_target_"])(**arguments) if "_target_" in value else arguments


def _can_be_stored(state: dict[str, Any]) -> bool:
    try:
        torch.save(state, stored := io.BytesIO())
        torch.load(io.BytesIO(stored.getvalue()), weights_only=True)
    except (pickle.PickleError, TypeError, AttributeError):
        return False
    return True
