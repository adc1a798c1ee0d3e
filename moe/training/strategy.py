"""Lightning's strategy and trainer for a layout."""

import logging
import warnings
from collections.abc import Sequence
from typing import Any

from lightning import Callback, Trainer
from lightning.fabric.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import ModelParallelStrategy, SingleDeviceStrategy, Strategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from moe.config.schema import Config
from moe.errors import UserError
from moe.parallel.collectives import gather_from_ranks
from moe.parallel.meshes import Meshes, build_meshes
from moe.training.internals import install_step_loop, set_timeout
from moe.training.launch.ascend import NPUAccelerator
from moe.training.launch.devices import collectives_backend, collectives_timeout, node_devices, own_device

_NOISE = (
    "LeafSpec",
    "`srun` command is available",
    "GPU available but not used",
    "smaller than the logging interval",  # the last step always logs
    "sync_dist=True",  # our metrics are already those of all ranks
)


class _Trainer(Trainer):
    def fit(self, *args: Any, **kwargs: Any) -> None:
        try:
            super().fit(*args, **kwargs)
        except SystemExit as error:
            if isinstance(error.__context__, KeyboardInterrupt):  # Lightning turns Ctrl-C into a plain failure
                raise KeyboardInterrupt from None
            raise
        except MisconfigurationException as error:
            raise UserError(f"Lightning refuses a callback's settings: {error}") from error
        except RuntimeError as error:
            if str(error).startswith("Early stopping conditioned on metric"):  # a misspelt `monitor`
                raise UserError(str(error)) from error
            raise


class ShardedStrategy(ModelParallelStrategy):
    """To Lightning every rank is data-parallel; `meshes` says what they share. Our launcher has started them."""

    meshes: Meshes

    def __init__(self, config: Config) -> None:
        super().__init__(
            data_parallel_size=config.trainer.world_size,
            tensor_parallel_size=1,
            process_group_backend=collectives_backend(config),
        )
        self.layout, self.collectives_timeout = config.layout, collectives_timeout(config)
        self.parallel_devices = node_devices(config)

    def setup_environment(self) -> None:
        super().setup_environment()
        self.meshes = build_meshes(self.layout, self.root_device.type)
        for group in self.meshes.process_groups():
            set_timeout(group, self.collectives_timeout)

    def barrier(self, name: str | None = None) -> None:
        """On the host, where no timeout hurries a rank that is still reading its weights."""
        gather_from_ranks(None)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        """On the host too. In a rehearsal the source may be a clone, which has this rank's value."""
        return gather_from_ranks(obj)[src]


def build_trainer(
    config: Config, callbacks: Sequence[Callback], logger: Logger | bool = False, done: int = 0
) -> Trainer:
    """For the steps after `done`. Checkpoints and progress are our callbacks' work."""
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for noise in _NOISE:
        warnings.filterwarnings("ignore", module=r"lightning\.", message=f".*{noise}")

    strategy: Strategy
    environment: Any  # named, or Lightning would probe for Slurm and MPI and launch on its own
    if config.layout.sharded:
        strategy, environment = ShardedStrategy(config), TorchElasticEnvironment()
    else:
        strategy, environment = SingleDeviceStrategy(own_device(config)), LightningEnvironment()
    trainer = _Trainer(
        accelerator=NPUAccelerator() if config.trainer.accelerator == "npu" else config.trainer.accelerator,
        # Lightning would refuse more devices than GPUs; the strategy holds the real list.
        devices=1,
        num_nodes=config.trainer.num_nodes,
        strategy=strategy,
        plugins=[environment],
        callbacks=list(callbacks),
        max_epochs=1,
        max_steps=config.trainer.max_steps,
        logger=logger,
        log_every_n_steps=config.trainer.log_every,
        # The module says when it validates. These tell callbacks that it is not once an epoch.
        val_check_interval=config.trainer.val_every or config.trainer.max_steps,
        check_val_every_n_epoch=None,
        num_sanity_val_steps=0,
        inference_mode=False,  # the tensors that FSDP2 gathers, and our bf16 copies, are used again with gradients
        detect_anomaly=config.debug.detect_anomaly,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
    )
    install_step_loop(trainer, done)
    return trainer
