"""The token cache. Everything in it is written under a lock and appears by a rename, so it is whole or absent.

CONTENT.bin    the ids, little-endian, of the narrowest unsigned type that holds the vocabulary
CONTENT.json   an `Entry`, written after them
STAMP.json     the same entry, found by the files' paths, sizes and times without reading them
STATE.whole    empty; says that a large token file with this size and these times has its fingerprint
"""

import contextlib
import hashlib
import json
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from moe.atomic import discard_leftovers, replacing, write_text
from moe.data.progress import progress_bar
from moe.errors import UserError, require

log = logging.getLogger(__name__)

VERSION = 1  # of this layout, and of the rules that turn files into ids
# A file this young could change again within one tick of its file system's clock, and keep its times.
_SETTLED_SECONDS = 2
_ALWAYS_HASHED = 1 << 24  # bytes; a larger token file is hashed only once something has written to it or moved it


@dataclass(frozen=True)
class Entry:
    name: str | None  # of the cache's token file; None if the tokens stay in the user's files
    size: int  # bytes
    fingerprint: str


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("MOE_CACHE") or home / "moe-recipes").expanduser() / f"tokens-v{VERSION}"


def cached(
    files: Sequence[Path], settings: object, tokens: Callable[[], Iterator[np.ndarray]], *, store: bool
) -> Entry:
    """The entry for `tokens()`, which depends on the files' content and on `settings` alone, and runs once for them."""
    states = [_state(file) for file in files]
    stamp = _key(settings, states)
    if entry := _read(stamp):
        return entry
    with _locked(stamp):  # so that of many ranks, one reads the files
        if entry := _read(stamp):
            return entry
        settled = all(abs(time.time() - state[-1] / 1e9) > _SETTLED_SECONDS for state in states)

        def unchanged_tokens() -> Iterator[np.ndarray]:
            yield from tokens()
            for file, state in zip(files, states, strict=True):
                require(_state(file) == state, f"{file} changed while it was read. Start again once it is complete.")

        if store:
            entry = _stored(_key(settings, _digests(files)), unchanged_tokens())
        else:
            entry = Entry(None, *_consume(unchanged_tokens(), lambda _: None))
        if settled:
            _write(stamp, entry)
        return entry


def derived(facts: object, tokens: Callable[[], Iterator[np.ndarray]]) -> Entry:
    """The entry for `tokens()`, which depends on `facts` alone."""
    return _read(key := _key(facts)) or _stored(key, tokens())


def _stored(key: str, tokens: Iterator[np.ndarray]) -> Entry:
    with _locked(key):
        if (entry := _read(key)) is None:
            if (cache_folder() / f"{key}.json").exists():
                log.warning(f"{cache_folder() / key}.bin of the token cache is damaged or gone, and is made again.")
            with replacing(cache_folder() / f"{key}.bin") as partial, partial.open("wb") as file:
                entry = Entry(f"{key}.bin", *_consume(tokens, file.write))
            _mark_whole(entry)
            _write(key, entry)
        return entry


def _consume(tokens: Iterator[np.ndarray], write: Callable[[bytes], object]) -> tuple[int, str]:
    size, digest = 0, hashlib.sha256()
    for block in map(np.ndarray.tobytes, tokens):
        size += len(block)
        digest.update(block)
        write(block)
    return size, digest.hexdigest()


def _state(file: Path) -> tuple[str, int, int, int, int]:
    """The last, the time of change, is one that `cp -p` and `touch` cannot set back."""
    status = file.stat()
    return str(file.absolute()), status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns


def _digests(files: Sequence[Path]) -> list[str]:
    digests = []
    with progress_bar("Hashing", sum(path.stat().st_size for path in files)) as bar:
        for path in files:
            digest = hashlib.sha256()
            with path.open("rb") as file:
                while block := file.read(1 << 20):
                    digest.update(block)
                    bar.update(len(block))
            digests.append(digest.hexdigest())
    return digests


def _key(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]


def _read(key: str) -> Entry | None:
    """None too for an entry that is damaged or partly deleted, which is then made again."""
    try:
        entry = Entry(**json.loads((cache_folder() / f"{key}.json").read_bytes()))
        return entry if entry.name is None or _is_whole(entry) else None
    except (OSError, ValueError, TypeError):
        return None


def _is_whole(entry: Entry) -> bool:
    if _mark(entry).exists():
        return True
    if whole := _digests([cache_folder() / str(entry.name)]) == [entry.fingerprint]:
        _mark_whole(entry)
    return whole


def _mark_whole(entry: Entry) -> None:
    if entry.size > _ALWAYS_HASHED:
        with contextlib.suppress(OSError):  # a cache that is read-only still serves
            _mark(entry).touch()


def _mark(entry: Entry) -> Path:
    return cache_folder() / f"{_key(entry.name, entry.fingerprint, _state(cache_folder() / str(entry.name))[1:])}.whole"


def _write(key: str, entry: Entry) -> None:
    write_text(cache_folder() / f"{key}.json", json.dumps(asdict(entry)))


@contextlib.contextmanager
def _locked(key: str) -> Iterator[None]:
    """The system frees the lock of a process that is killed, and the next holder removes what that left."""
    folder = cache_folder()
    lock = FileLock(folder / f"{key}.lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=2)
        except Timeout:
            log.info("Waiting for another process that is preparing the same corpus.")
            lock.acquire()
        discard_leftovers(folder, key)
        yield
    except OSError as error:
        if (path := Path(error.filename or folder)) not in (folder, *folder.parents) and path.parent != folder:
            raise  # of one of the user's files
        raise UserError(
            f"Cannot write the token cache in {folder}: {error.strerror}. Set MOE_CACHE to a writable folder with room."
        ) from error
    finally:
        lock.release()
