"""Letting gloo's threads finish before the process exits.

A worker thread frees a collective's tensors after the caller has its result, and needs the GIL for that. If Python is
shutting down by then, the process aborts with "terminate called without an active exception". The threads cannot be
joined: they live as long as their group, which DTensor's caches keep past `destroy_process_group`.
"""

import contextlib
import time
from pathlib import Path

_PAUSE_SECONDS = 0.1
_MOST_PAUSES = 100


def wait_for_idle_gloo() -> None:
    """Leaves the GIL free until no worker has anything to run. Without Linux's /proc, one pause has to do."""
    for _ in range(_MOST_PAUSES):
        time.sleep(_PAUSE_SECONDS)
        if not any(_is_runnable_worker(thread) for thread in Path("/proc/self/task").glob("*")):
            return


def _is_runnable_worker(thread: Path) -> bool:
    with contextlib.suppress(OSError):  # the thread has ended
        return b"(pt_gloo_runloop) R" in (thread / "stat").read_bytes()
    return False
