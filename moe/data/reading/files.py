"""Which files a path means, in which order, and what their names say of their format."""

import glob
import logging
import os
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from moe.data.cache import cache_folder
from moe.errors import UserError, require

log = logging.getLogger(__name__)

COMPRESSED = (".gz", ".gzip", ".zst", ".zstd")
_ARRAYS = (".npy", ".ds")  # in a folder with other data these are embeddings or the like, and left out
_FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".bin", ".idx", *_ARRAYS), "tokens"),
}
# What a downloaded data set holds besides its data.
_NOT_DATA = ("readme", "license", "licence", "dataset_info", "dataset_infos", "dataset_dict")


def format_of(file: Path) -> str | None:
    name = Path(file.name.lower())
    return _FORMATS.get((Path(name.stem) if name.suffix in COMPRESSED else name).suffix)


def is_table(file: Path) -> bool:
    return format_of(file) is None and bool({".csv", ".tsv"} & set(map(str.lower, file.suffixes)))


def sibling(file: Path, suffix: str) -> Path | None:
    """The other file of a Megatron pair."""
    return next((each for each in map(file.with_suffix, (suffix, suffix.upper())) if each.is_file()), None)


def find_files(key: str, path: str | list[str] | None) -> list[Path]:
    """A list keeps its order and its repeats; a folder or a glob is sorted by path, code point by code point."""
    if path is None:
        return _standard_library()
    files = [file for entry in ([path] if isinstance(path, str) else path) for file in _expand(key, entry)]
    ready = {format_of(file) == "tokens": file for file in reversed(files)}
    if len(ready) > 1:
        raise UserError(
            f"{key}={path} has both token files ({ready[True]}) and text ({ready[False]}). "
            "Name one kind, with a glob such as folder/*.bin, or make them two sources of data.mix."
        )
    return files


def _expand(key: str, entry: str) -> list[Path]:
    path = Path(os.path.expanduser(entry))  # noqa: PTH111  (pathlib's raises on an unknown user)
    if path.exists():  # first, for a name may hold brackets
        matches = [path]
    elif Path(f"{path}.idx").exists():  # Megatron names a pair by its prefix
        matches = [Path(f"{path}.idx")]
    else:
        matches = list(_glob(path))
    problem = "nothing matches it" if "*" in entry or "?" in entry else "No such file or directory"
    require(matches, f"{key}: cannot read {entry}: {problem}. Name a file, a folder or a glob.")

    # The folders that a glob matches are entered only if it matches no file: `**` matches them and their files too.
    files = [match for match in matches if not match.is_dir()]
    if folders := [] if files else matches:
        below = {each for folder in folders for each in _folders(folder, set())}
        found = [child for folder in below for child in _children(folder) if not child.is_dir()]
        files = _data_among(found)
        require(
            files,
            f"{key}={entry} holds no file that ends in {', '.join(_FORMATS)}. "
            f"To read other files as text, use a glob: {key}='{path / '*.py'}'.",
        )
        if others := sorted(set(found) - set(files)):
            log.info(f"Left out {len(others):,} file(s) of {entry} that do not look like data, such as {others[0]}.")
    elif others := [match for match in matches if match.is_dir() and "**" not in entry]:
        log.info(f"Left out {len(others):,} folder(s) that {entry} matches, such as {min(others)}; ** enters them.")
    for file in files:
        require(file.is_file(), f"{key}: cannot read {file}: it is a broken link, a pipe or a device. Name a file.")
    return _each_once(sorted({_without_index(file) for file in files}, key=lambda file: file.parts))


def _glob(pattern: Path) -> Iterator[Path]:
    """The library's `**` would follow a circle of links without end, so each is replaced by its folders."""
    if "**" not in pattern.parts:
        yield from map(Path, glob.glob(str(pattern)))  # noqa: PTH207  (may be absolute)
        return
    at = pattern.parts.index("**")
    seen: set[Path] = set()
    for top in sorted(filter(Path.is_dir, _glob(Path(*pattern.parts[:at])))):
        for folder in _folders(top, seen):
            yield from _glob(Path(glob.escape(str(folder)), *(pattern.parts[at + 1 :] or ["*"])))


def _folders(top: Path, seen: set[Path]) -> Iterator[Path]:
    """It and those below, each once. It follows links, which data sets in the Hub's cache are made of."""
    if (real := top.resolve()) in seen:
        log.info(f"Left out {top}, which is {real} again.")
        return
    seen.add(real)
    yield top
    for child in _children(top):
        if child.is_dir() and not _is_ours(child):
            yield from _folders(child, seen)


def _children(folder: Path) -> list[Path]:
    return sorted(child for child in folder.iterdir() if not child.name.startswith("."))


def _is_ours(folder: Path) -> bool:
    """The token cache, a run's folder, or that of a sweep's job which failed before it began."""
    names = {child.name for child in _children(folder)}
    return (
        names >= {"run.json", "metrics.jsonl"} or names == {"error.txt"} or folder.resolve() == cache_folder().resolve()
    )


def _data_among(found: list[Path]) -> list[Path]:
    known = [file for file in found if format_of(file) is not None or file.suffix.lower() in COMPRESSED]
    files = [file for file in known if file.stem.lower() not in _NOT_DATA]
    arrays = {file for file in files if file.suffix.lower() in _ARRAYS}
    others = [file for file in files if file not in arrays]
    return sorted(arrays) if arrays and all(map(is_table, others)) else others  # OLMo keeps a table beside each array


def _each_once(files: list[Path]) -> list[Path]:
    first: dict[Path, Path] = {}
    repeats = [file for file in files if first.setdefault(file.resolve(), file) != file]
    if repeats:
        log.info(f"Left out {len(repeats):,} file(s) that are others under a second name, such as {repeats[0]}.")
    return list(first.values())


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
