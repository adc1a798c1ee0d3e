"""Lightning's strategy and trainer for a layout."""

import logging
import warnings
from collections.abc import Sequence
from typing import Any

from lightning import Callback, Trainer
from lightning.fabric.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy, SingleDeviceStrategy, Strategy

from moe.config.schema import Config
from moe.parallel.meshes import Meshes, build_meshes
from moe.training.launch.ascend import NPUAccelerator
from moe.training.launch.devices import collectives_backend, node_devices, own_device


class _Trainer(Trainer):
    def fit(self, *args: Any, **kwargs: Any) -> None:
        try:
            super().fit(*args, **kwargs)
        except SystemExit as error:
            if isinstance(error.__context__, KeyboardInterrupt):  # Lightning turns Ctrl-C into a plain failure
                raise KeyboardInterrupt from None
            raise


class ShardedStrategy(ModelParallelStrategy):
    """Every rank is data-parallel; `meshes` says how they share the weights. The launcher has started the processes."""

    meshes: Meshes

    def __init__(self, config: Config) -> None:
        super().__init__(
            data_parallel_size=config.trainer.world_size,
            tensor_parallel_size=1,
            process_group_backend=collectives_backend(config),
        )
        self.layout = config.layout
        self.parallel_devices = node_devices(config)

    def setup_environment(self) -> None:
        super().setup_environment()
        self.meshes = build_meshes(self.layout, self.root_device.type)


def build_trainer(config: Config, callbacks: Sequence[Callback]) -> Trainer:
    """A trainer that only loops: checkpoints, logging and progress are our callbacks' work."""
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module=r"lightning\.", message=".*(LeafSpec|GPU available but not used).*")

    strategy: Strategy
    environment: Any  # named, or Lightning would probe for Slurm and MPI and launch on its own
    if config.layout.sharded:
        strategy, environment = ShardedStrategy(config), TorchElasticEnvironment()
    else:
        strategy, environment = SingleDeviceStrategy(own_device(config)), LightningEnvironment()
    return _Trainer(
        accelerator=NPUAccelerator() if config.trainer.accelerator == "npu" else config.trainer.accelerator,
        # Lightning would refuse more devices than GPUs; the strategy holds the real list.
        devices=1,
        num_nodes=config.trainer.num_nodes,
        strategy=strategy,
        plugins=[environment],
        callbacks=list(callbacks),
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
    )
