"""The callbacks that the user's own command and recipes name. A stored config never gets here."""

import logging
import pkgutil
from typing import Any

from lightning import Callback
from lightning.pytorch import callbacks as stock

from moe.errors import UserError, require
from moe.runs.state import NOT_PLAIN, is_plain

log = logging.getLogger(__name__)

_LIGHTNING_CHECKPOINT_HOOKS = ("on_save_checkpoint", "on_load_checkpoint")
_OUR_METRICS = ("train/", "val/", "val_loss/", "moe/", "lr-")
_OUR_WORK = {
    stock.Checkpoint: "writes Lightning's checkpoints. Use trainer.checkpoint_every and trainer.keep_best",
    stock.ProgressBar: "is a second progress bar. Remove it",
    stock.ModelSummary: "is a model summary. Use `moe plan`",
    stock.GradientAccumulationScheduler: "changes Lightning's accumulation. Use data.global_batch and data.micro_batch",
    stock.BaseFinetuning: "freezes weights after the step is set up. Use optim.freeze",
    stock.StochasticWeightAveraging: "counts in epochs, and a run is one epoch. Remove it",
    stock.WeightAveraging: "validates other weights than the checkpoints would hold. Remove it",
    stock.BatchSizeFinder: "runs a loop of its own. Use `moe plan`",
    stock.LearningRateFinder: "runs a loop of its own. Sweep optim.lr",
}


def build_callbacks(configs: dict[str, Any]) -> list[Callback]:
    callbacks = [_build(name, config) for name, config in configs.items() if config is not None]
    keys = [callback.state_key for callback in callbacks if callback.state_dict()]
    require(
        len(set(keys)) == len(keys),
        "Two of the callbacks would save their state under one name. Give each its own `state_key`.",
    )
    if all(type(callback).__module__.startswith("lightning.") for callback in callbacks):  # so nothing else is logged
        for stopping in (each for each in callbacks if isinstance(each, stock.EarlyStopping)):
            require(
                stopping.monitor.startswith(_OUR_METRICS),
                f"Early stopping monitors {stopping.monitor}, which is not logged. Choose a metric such as val/loss.",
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
    require(is_plain(callback.state_dict()), f"{named} {NOT_PLAIN}")
    if any(getattr(type(callback), hook) is not getattr(Callback, hook) for hook in _LIGHTNING_CHECKPOINT_HOOKS):
        log.warning(f"{named} hooks Lightning's checkpoints, which a run does not write. Use its state_dict instead.")
    return callback


def _instantiate(value: Any) -> Any:
    """Not Hydra's, which would interpolate the text that composing has already resolved."""
    if not isinstance(value, dict):
        return [_instantiate(each) for each in value] if isinstance(value, list) else value
    arguments = {key: _instantiate(each) for key, each in value.items() if key != "_target_"}
    return pkgutil.resolve_name(value["_target_"])(**arguments) if "_target_" in value else arguments
