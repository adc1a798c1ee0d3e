"""Where the rows of metrics go besides metrics.jsonl."""

import contextlib
import importlib.util
import logging
import netrc
import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from moe.config.schema import Config
from moe.errors import UserError, require
from moe.runs.folder import RunFolder
from moe.training.callbacks.health import ExpertLoad

log = logging.getLogger(__name__)

Record = Callable[[dict[str, Any], ExpertLoad | None], None]  # a row, and the load if its step validated

_CONNECT_SECONDS, _FINISH_SECONDS = 30, 120


@dataclass(frozen=True)
class RunIdentity:
    id: str
    name: str
    group: str | None  # the sweep


def check_logger(name: str) -> None:
    require(
        name not in ("wandb", "tensorboard") or importlib.util.find_spec(name),
        f"logger={name} needs the {name} package. Run `pip install {name}`, or use logger=csv.",
    )


@contextlib.contextmanager
def open_logger(config: Config, folder: RunFolder, identity: RunIdentity) -> Iterator[Record]:
    if config.logger.name == "none":
        yield lambda row, load: None
    elif config.logger.name == "wandb":
        run, exit_code = _start_wandb(config, folder.path, identity), 1
        try:  # not `with run`, which prints a traceback for every error
            yield lambda row, load: run.log(_without_step(row) | _heat_map(load), step=row["step"], commit=True)
            exit_code = 0
        finally:
            run.finish(exit_code)
    else:
        with _local_logger(config.logger.name, folder) as record:
            yield record


@contextlib.contextmanager
def _local_logger(name: str, folder: RunFolder) -> Iterator[Record]:
    """Starts from the rows before a resume, so that it shows what metrics.jsonl holds."""
    logger: CSVLogger | TensorBoardLogger
    if name == "csv":
        (folder.path / "metrics.csv").unlink(missing_ok=True)
        warnings.filterwarnings("ignore", message="Experiment logs directory")  # says it deletes files; it does not
        logger = CSVLogger(folder.path, name="", version="", flush_logs_every_n_steps=1)
    else:
        logger = TensorBoardLogger(folder.path, name="tensorboard", version="", default_hp_metric=False, purge_step=1)

    def record(row: dict[str, Any], load: ExpertLoad | None = None) -> None:
        logger.log_metrics(_without_step(row), row["step"])

    try:
        for row in folder.history:
            record(row)
        yield record
    finally:
        logger.finalize("success")


def _start_wandb(config: Config, folder: Path, identity: RunIdentity) -> Any:
    import wandb

    def start(mode: Any) -> Any:
        timeout = float(os.environ.get("WANDB_INIT_TIMEOUT", _CONNECT_SECONDS))
        return wandb.init(
            mode=mode,
            project=config.logger.project or os.environ.get("WANDB_PROJECT", "moe-recipes"),
            entity=config.logger.entity,
            id=identity.id,
            name=config.logger.run_name or identity.name,
            group=identity.group,
            resume="allow" if mode == "online" else None,
            config=asdict(config),
            dir=folder,
            # Its console capture would fight with the progress bar.
            settings=wandb.Settings(silent=True, console="off", init_timeout=timeout, finish_timeout=_FINISH_SECONDS),
        )

    mode = os.environ.get("WANDB_MODE", "online")
    if mode == "disabled":
        return start(mode)
    if mode != "online":
        reason = f"WANDB_MODE={mode}"
    elif not _has_credentials():  # wandb would prompt for them
        reason = "no credentials"
    else:
        try:
            run = start("online")
        except wandb.Error as error:
            reason = f"could not connect: {str(error).splitlines()[0]}"
            wandb.teardown()  # or the failed attempt would keep the run's id
        else:
            log.info(f"wandb: {run.url}")
            return run
    try:
        run = start("offline")
    except wandb.Error as error:
        raise UserError(f"wandb refuses the logger settings: {error}") from error
    log.info(f"wandb is offline ({reason}). To upload this run: wandb sync {Path(run.dir).parent}")
    return run


def _heat_map(load: ExpertLoad | None) -> dict[str, Any]:
    if load is None:
        return {}
    import wandb

    from moe.runs.heat_map import load_figure

    return {"moe/expert_load": wandb.Image(load_figure(load.layers, load.counts))}


def _has_credentials() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    import wandb

    server = urlsplit(wandb.setup().settings.base_url).netloc  # `wandb login --host` stores it in a settings file
    try:
        return server in netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False


def _without_step(row: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in row.items() if name != "step"}
