"""A run in wandb, whose curves are those of metrics.jsonl. wandb's own settings decide whether it is online."""

import bisect
import contextlib
import hashlib
import itertools
import json
import logging
import os
import re
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from moe.atomic import write_json
from moe.config.schema import Config
from moe.errors import UserError
from moe.runs.expert_load import ExpertLoad
from moe.runs.files import read_json
from moe.runs.folder import RunFolder, read_rows

log = logging.getLogger(__name__)

_CONNECT_SECONDS, _FINISH_SECONDS = 30, 120
_RECORD = "wandb.json"  # the wandb run that was last closed here, and a digest of the rows that it holds

Row = dict[str, Any]


@dataclass(frozen=True)
class RunIdentity:
    id: str
    name: str
    group: str | None  # the sweep
    is_new: bool  # no earlier command has used the id
    history: Path | None  # the folder whose rows a resumed run begins with


class WandbRun:
    """wandb can add steps to a run, but not take any back. So a resume goes on in the same run only if that holds no
    step beyond the checkpoint, and otherwise in a new one. Either way, it first gets the rows that it lacks.
    """

    def __init__(self, config: Config, folder: RunFolder, identity: RunIdentity) -> None:
        self._config, self._folder, self._identity = config, folder.path, identity
        self._rows, self._digest = 0, hashlib.sha256()
        record, history = _read_record(identity, folder.history), folder.history
        new_id = identity.id if identity.is_new else f"{identity.id}-{uuid.uuid4().hex[:6]}"
        (self._folder / _RECORD).unlink(missing_ok=True)  # until it is closed, it may hold any step

        self.run, reason = self._start(record.get("id", new_id))
        if record and not self._can_follow(record, history):
            self.run.finish()
            (self.run, reason), record = self._start(new_id), {}
        held = record.get("rows", 0)
        if record and not self.run.offline:  # the server knows better, as an upload may have failed
            held = bisect.bisect_left(history, self.run.step, key=lambda row: row["step"])
        self._announce(reason, replaces=bool(history) and not record)
        for row in history[:held]:
            self._count(row)
        self._catch_up()

    def _can_follow(self, record: dict[str, Any], history: Sequence[Row]) -> bool:
        """Another branch of the run may have added steps on the server."""
        if self.run.disabled or self.run.offline != record["offline"]:
            return False
        return self.run.offline or self.run.step <= max((row["step"] for row in history), default=0) + 1

    def log(self, step: int, metrics: dict[str, float], load: ExpertLoad | None) -> None:
        self.run.log(metrics | _heat_map(load), step=step, commit=True)
        self._count({"step": step, **metrics})

    def _catch_up(self) -> None:
        for row in itertools.islice(read_rows(self._folder), self._rows, None):
            self.log(row.pop("step"), row, None)

    def close(self, exit_code: int) -> None:
        self._catch_up()  # Ctrl-C may have come between the file's row and ours
        record = {
            "id": self.run.id,
            "offline": self.run.offline,
            "rows": self._rows,
            "digest": self._digest.hexdigest(),
        }
        disabled = self.run.disabled
        self.run.finish(exit_code)
        with contextlib.suppress(OSError):  # without it, a resume starts a new run
            if not disabled:
                write_json(self._folder / _RECORD, record)

    def _count(self, row: Row) -> None:
        self._rows += 1
        self._digest.update(json.dumps(row).encode())

    def _start(self, run_id: str) -> tuple[Any, str]:
        """The run, and why it would be offline."""
        import wandb

        mode = wandb.setup().settings.mode
        reason = f"its settings have the mode {mode}"
        try:
            if mode in ("offline", "dryrun", "disabled"):
                return self._init(run_id, mode), reason
            try:
                if wandb.login(prompt=False, verify=False):
                    return self._init(run_id, mode, resume="allow"), ""
                reason = "no credentials"
            except wandb.Error as error:
                reason = f"could not connect: {str(error).splitlines()[0]}"
                wandb.teardown()  # or the failed attempt would keep the run's id
            return self._init(run_id, "offline"), reason
        except (wandb.Error, ValueError) as error:
            raise UserError(f"wandb refuses the logger settings: {error}") from error

    def _init(self, run_id: str, mode: Any, resume: Any = None) -> Any:
        import wandb

        logger, timeout = self._config.logger, float(os.environ.get("WANDB_INIT_TIMEOUT", _CONNECT_SECONDS))
        return wandb.init(
            mode=mode,
            project=logger.project or wandb.setup().settings.project or "moe-recipes",
            entity=logger.entity,
            id=run_id,
            name=logger.run_name or self._identity.name,
            group=self._identity.group,
            tags=logger.tags or None,
            notes=logger.notes,
            resume=resume,
            config=asdict(self._config),
            dir=self._folder,
            # Its console capture would fight with the progress bar.
            settings=wandb.Settings(silent=True, console="off", init_timeout=timeout, finish_timeout=_FINISH_SECONDS),
        )

    def _announce(self, reason: str, replaces: bool) -> None:
        if self.run.disabled:
            return
        where = f" is offline ({reason}). To upload this run: wandb sync {Path(self.run.dir).parent}"
        log.info(f"wandb{where if self.run.offline else f': {self.run.url}'}")
        if replaces:
            log.info(f"This is a new wandb run, {self.run.id}, which gets every row from the first step on.")


@contextlib.contextmanager
def wandb_run(config: Config, folder: RunFolder, identity: RunIdentity) -> Iterator[WandbRun]:
    run, exit_code = WandbRun(config, folder, identity), 1
    try:  # not `with wandb.init()`, which prints a traceback for every error
        yield run
        exit_code = 0
    finally:
        run.close(exit_code)


def _read_record(identity: RunIdentity, history: Sequence[Row]) -> dict[str, Any]:
    """Empty, unless it is of a wandb run of this run that holds the first rows of `history` and no others."""
    with contextlib.suppress(ValueError, TypeError, KeyError):
        record = (identity.history and read_json(identity.history / _RECORD)) or {}
        digest = hashlib.sha256("".join(map(json.dumps, history[: record["rows"]])).encode()).hexdigest()
        is_ours = re.fullmatch(rf"{identity.id}(-\w+)?", record["id"]) and isinstance(record["offline"], bool)
        if is_ours and record["digest"] == digest:
            return record
    return {}


def _heat_map(load: ExpertLoad | None) -> dict[str, Any]:
    if load is None:
        return {}
    import wandb

    from moe.runs.heat_map import load_figure

    return {"moe/expert_load": wandb.Image(load_figure(load.layers, load.counts))}
