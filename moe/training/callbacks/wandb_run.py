"""A run in wandb: online where that can be had without a prompt, and otherwise offline."""

import contextlib
import logging
import netrc
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from moe.config.schema import Config
from moe.errors import UserError
from moe.runs.expert_load import ExpertLoad

log = logging.getLogger(__name__)

_CONNECT_SECONDS, _FINISH_SECONDS = 30, 120


@dataclass(frozen=True)
class RunIdentity:
    id: str
    name: str
    group: str | None  # the sweep


@contextlib.contextmanager
def wandb_run(config: Config, folder: Path, identity: RunIdentity) -> Iterator[Any]:
    run, exit_code = _start(config, folder, identity), 1
    try:  # not `with run`, which prints a traceback for every error
        yield run
        exit_code = 0
    finally:
        run.finish(exit_code)


def _start(config: Config, folder: Path, identity: RunIdentity) -> Any:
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
            tags=config.logger.tags or None,
            notes=config.logger.notes,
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
    except (wandb.Error, ValueError) as error:
        raise UserError(f"wandb refuses the logger settings: {error}") from error
    log.info(f"wandb is offline ({reason}). To upload this run: wandb sync {Path(run.dir).parent}")
    return run


def heat_map(load: ExpertLoad | None) -> dict[str, Any]:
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
