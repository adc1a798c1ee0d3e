"""The trainer's Lightning logger, which makes one row of each logged step, and the places that the rows go to."""

import contextlib
import importlib.util
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger

from moe.config.schema import Config
from moe.errors import require
from moe.runs.expert_load import ExpertLoad
from moe.runs.files import drop_link, writing
from moe.runs.folder import RunFolder
from moe.training.callbacks.wandb_run import RunIdentity, wandb_run

Destination = Callable[[int, dict[str, float], ExpertLoad | None], None]  # the load, if that step validated


class RowLogger(Logger):
    """What callbacks log joins the next row, so that metrics.jsonl and every logger hold the same, at the same step."""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__()
        self.folder = folder
        self.destinations: list[Destination] = []
        self.experiment: Any = None  # the wandb run, or else TensorBoard's writer, for a callback's pictures and tables
        self._pending: dict[str, float] = {}

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(self.folder.path)

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """run.json has the config."""

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self._pending |= {name: float(value) for name, value in metrics.items() if name not in ("epoch", "step")}

    def write_row(self, step: int, metrics: dict[str, float], load: ExpertLoad | None) -> None:
        metrics, self._pending = metrics | {k: v for k, v in self._pending.items() if k not in metrics}, {}
        self.folder.append({"step": step, **metrics}, load)
        with writing(self.folder.path):
            for destination in self.destinations:
                destination(step, metrics, load)


def check_loggers(config: Config) -> None:
    for name in config.logger.names:
        require(
            name == "csv" or importlib.util.find_spec(name),
            f"logger={name} needs the {name} package. Run `pip install {name}`, or use logger=csv.",
        )


@contextlib.contextmanager
def destinations_opened(logger: RowLogger, config: Config, identity: RunIdentity) -> Iterator[None]:
    """For the first rank."""
    with contextlib.ExitStack() as stack:
        for name in config.logger.names:
            if name == "wandb":
                run = stack.enter_context(wandb_run(config, logger.folder, identity))
                logger.experiment = run.run
                logger.destinations.append(run.log)
            else:
                local = _local_logger(name, logger.folder)
                stack.callback(local.finalize, "success")
                logger.destinations.append(_to_local(local))
                if name == "tensorboard" and logger.experiment is None:
                    logger.experiment = local.experiment
        yield


def _to_local(local: Logger) -> Destination:
    return lambda step, metrics, load: local.log_metrics(metrics, step)


def _local_logger(name: str, folder: RunFolder) -> CSVLogger | TensorBoardLogger:
    """Starts from the rows before a resume, so that it shows what metrics.jsonl holds."""
    local: CSVLogger | TensorBoardLogger
    if name == "csv":
        (folder.path / "metrics.csv").unlink(missing_ok=True)
        warnings.filterwarnings("ignore", message="Experiment logs directory")  # says it deletes files; it does not
        local = CSVLogger(folder.path, name="", version="", flush_logs_every_n_steps=1)
    else:
        drop_link(folder.path / "tensorboard" / "hparams.yaml")
        local = TensorBoardLogger(folder.path, name="tensorboard", version="", default_hp_metric=False, purge_step=1)
    for row in folder.history:
        local.log_metrics({key: value for key, value in row.items() if key != "step"}, row["step"])
    return local
