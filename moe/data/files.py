"""Which files `data.path` means, in which order, and what their names say of their format."""

import glob
import logging
import os
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from moe.config.data import DataConfig
from moe.errors import UserError, require

log = logging.getLogger(__name__)

COMPRESSED = (".gz", ".gzip", ".zst", ".zstd")
_FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".bin", ".idx"), "tokens"),
}
# What a downloaded data set holds besides its data.
_NOT_DATA = ("readme", "license", "licence", "dataset_info", "dataset_infos", "dataset_dict")


def format_of(file: Path) -> str | None:
    name = Path(file.name.lower())
    return _FORMATS.get((Path(name.stem) if name.suffix in COMPRESSED else name).suffix)


def sibling(file: Path, suffix: str) -> Path | None:
    """The other file of a Megatron pair."""
    return next((each for each in map(file.with_suffix, (suffix, suffix.upper())) if each.is_file()), None)


def find_files(config: DataConfig) -> list[Path]:
    """A list keeps its order; a folder or a glob is sorted by path, code point by code point."""
    if config.path is None:
        return _standard_library()
    files = [file for entry in config.paths for file in _expand(entry)]
    ready = {format_of(file) == "tokens": file for file in reversed(files)}
    if len(ready) > 1:
        raise UserError(
            f"data.path={config.path} has both token files ({ready[True]}) and text ({ready[False]}). "
            "Name one kind, with a glob such as folder/*.bin."
        )
    return files


def _expand(entry: str) -> list[Path]:
    path = Path(os.path.expanduser(entry))  # noqa: PTH111  (pathlib's raises on an unknown user)
    if path.exists():  # first, for a name may hold brackets
        matches = [path]
    elif Path(f"{path}.idx").exists():  # Megatron names a pair by its prefix
        matches = [Path(f"{path}.idx")]
    else:
        matches = [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207  (may be absolute)
    problem = "nothing matches it" if "*" in entry or "?" in entry else "No such file or directory"
    require(matches, f"data.path: cannot read {entry}: {problem}. Name a file, a folder or a glob.")

    # The folders that a glob matches are entered only if it matches no file: `**` matches them and their files too.
    files = [match for match in matches if not match.is_dir()]
    if folders := [] if files else matches:
        found = [file for folder in folders for file in _walk(folder)]
        files = [file for file in found if _is_data(file)]
        require(
            files,
            f"data.path={entry} holds no file that ends in {', '.join(_FORMATS)}. "
            f"To read other files as text, use a glob: data.path='{path / '*.py'}'.",
        )
        if others := sorted(set(found) - set(files)):
            log.info(f"Left out {len(others):,} file(s) of {entry} that do not look like data, such as {others[0]}.")
    elif others := [match for match in matches if match.is_dir() and "**" not in entry]:
        log.info(f"Left out {len(others):,} folder(s) that {entry} matches, such as {min(others)}; ** enters them.")
    for file in files:
        require(file.is_file(), f"data.path: cannot read {file}: it is a broken link, a pipe or a device. Name a file.")
    return sorted({_without_index(file) for file in files}, key=lambda file: file.parts)


def _walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Follows links, which data sets in the Hub's cache are made of, but not round in a circle."""
    if (real := folder.resolve()) in above:
        return
    for child in folder.iterdir():
        if not child.name.startswith("."):
            yield from _walk(child, above | {real}) if child.is_dir() else [child]


def _is_data(file: Path) -> bool:
    known = format_of(file) is not None or file.suffix.lower() in COMPRESSED
    return known and file.stem.lower() not in _NOT_DATA


def _without_index(file: Path) -> Path:
    if file.suffix.lower() != ".idx":
        return file
    if (tokens := sibling(file, ".bin")) is None:
        raise UserError(f"{file} is an index, and its {file.stem}.bin is missing. Put that beside it.")
    return tokens


def _standard_library() -> list[Path]:
    """Its top-level modules, but for the generated one that describes the machine."""
    folder = Path(sysconfig.get_path("stdlib"))
    files = sorted(file for file in folder.glob("*.py") if not file.name.startswith("_sysconfigdata"))
    require(files, f"This Python has no source files in {folder} to train on. Set data.path to a text file.")
    return files
