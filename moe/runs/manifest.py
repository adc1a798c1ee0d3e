"""A checkpoint's manifest.json: where the run stood, and the checksums of its files."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from moe.errors import UserError, escaped, require
from moe.runs.files import read_json
from moe.runs.stored_config import has_type

FORMAT_VERSION = 2
MANIFEST, CALLBACKS, INDEX, PIECES = "manifest.json", "callbacks.pt", ".metadata", "pieces.json"


class DamagedCheckpoint(UserError):
    def __str__(self) -> str:
        return escaped(f"Checkpoint {self.args[0]} is damaged: {self.args[1]}.")


@dataclass(frozen=True)
class Progress:
    """What a checkpoint holds besides tensors. Version 1 has only the first four."""

    step: int  # with the config, it fixes the position in the data
    config: dict[str, Any]
    data_fingerprint: str
    wandb_id: str  # the run's id, whatever its logger
    schedule: dict[str, Any] | None = None  # the scheduler's state
    data: dict[str, Any] | None = None  # the data module's
    asked: dict[str, Any] | None = None  # the keys that may be `auto`, before they were resolved
    vocab_size: int | None = None
    weights_only: bool = False
    stopped_by: str | None = None
    base: dict[str, str] | None = None  # under LoRA, the model whose weights it leaves out; see base.py


@dataclass(frozen=True)
class Manifest:
    progress: Progress
    files: dict[str, str]  # the SHA-256 of each
    sizes: dict[str, int]  # of the tensors' files; version 1 has none

    def write(self, folder: Path) -> None:
        content = {"format_version": FORMAT_VERSION, **asdict(self.progress), "files": self.files, "sizes": self.sizes}
        (folder / MANIFEST).write_text(json.dumps(content | {"checksum": _digest(content)}, indent=2) + "\n")


def read_manifest(path: Path) -> Manifest:
    """Of a checkpoint whose files are all there, at their sizes. Whoever reads one checks its bytes."""
    try:
        content = read_json(path / MANIFEST)
    except ValueError as error:
        raise DamagedCheckpoint(path, str(error)) from None
    if content is None:
        raise DamagedCheckpoint(path, f"{MANIFEST} is missing")
    version = content.get("format_version")
    require(
        not isinstance(version, int) or version <= FORMAT_VERSION,
        f"Checkpoint {path} has format version {version}, and we read up to {FORMAT_VERSION}. Upgrade moe-recipes.",
    )
    if content.pop("checksum", None) != _digest(content):
        raise DamagedCheckpoint(path, f"{MANIFEST} fails its checksum")

    content.setdefault("sizes", {})
    content.setdefault("weights_only", False)
    kinds = {field.name: field.type for field in (*fields(Progress), *fields(Manifest)) if field.name != "progress"}
    for name, kind in kinds.items():
        if not has_type(content.get(name), kind):
            raise DamagedCheckpoint(path, f"{MANIFEST} has no valid {name}")
    if not re.fullmatch(r"[\w-]*", content["wandb_id"]) or INDEX not in content["files"]:
        raise DamagedCheckpoint(path, f"{MANIFEST} has no valid wandb_id or files")
    if content.get("base") is not None and content["base"].keys() != {"location", "sha256"}:
        raise DamagedCheckpoint(path, f"{MANIFEST} has no valid base")
    for name in content["files"]:
        if ".." in name.split("/") or name.startswith("/") or not (path / name).is_file():
            raise DamagedCheckpoint(path, f"{name} is missing")
        if name in content["sizes"] and (path / name).stat().st_size != content["sizes"][name]:
            raise DamagedCheckpoint(path, f"{name} has another size than was written")
    progress = Progress(**{field.name: content.get(field.name) for field in fields(Progress)})  # type: ignore[arg-type]
    return Manifest(progress, content["files"], content["sizes"])


def _digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
