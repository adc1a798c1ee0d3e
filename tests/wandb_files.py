"""Reads an offline wandb run back from its file: protobuf records in LevelDB's log framing."""

import json
import struct
from dataclasses import dataclass, field

from wandb.proto.wandb_internal_pb2 import Record

_FILE_HEADER, _CHUNK_HEADER, _BLOCK = 7, 7, 32768
_WHOLE, _LAST = 1, 4


@dataclass
class OfflineRun:
    id: str = ""
    name: str = ""
    group: str = ""
    notes: str = ""
    tags: tuple = ()
    config: dict = field(default_factory=dict)
    history: list = field(default_factory=list)
    exit_code: int | None = None


def read_runs(folder):
    """Oldest first."""
    return [
        _read_run(file) for file in sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=lambda f: f.stat().st_mtime)
    ]


def _read_run(file):
    run = OfflineRun()
    for record in _records(file.read_bytes()):
        if record.HasField("run"):
            run.id, run.name, run.group = record.run.run_id, record.run.display_name, record.run.run_group
            run.notes, run.tags = record.run.notes, tuple(record.run.tags)
            run.config = _values(record.run.config.update)
        elif record.HasField("history"):
            run.history.append(_values(record.history.item))
        elif record.HasField("exit"):
            run.exit_code = record.exit.exit_code
    return run


def _values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def _records(data):
    position, pending = _FILE_HEADER, b""
    while position + _CHUNK_HEADER <= len(data):
        if (room := -position % _BLOCK) < _CHUNK_HEADER:
            position += room
        _, length, kind = struct.unpack_from("<IHB", data, position)
        position += _CHUNK_HEADER + length
        pending += data[position - length : position]
        if kind in (_WHOLE, _LAST):
            yield Record.FromString(pending)
            pending = b""
