"""What a command prints while it runs."""

import logging
import sys
import threading
import warnings
from typing import Any

from tqdm import tqdm

from moe.errors import escaped


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = "Warning: " if record.levelno == logging.WARNING else ""
        tqdm.write(label + escaped(record.getMessage()), file=sys.stdout)
        sys.stdout.flush()


def configure_console(rank: int = 0) -> None:
    """Plain lines, from the first rank only."""
    log = logging.getLogger("moe")
    log.handlers, log.propagate = [_AboveProgressBar()], False
    log.setLevel(logging.INFO if rank == 0 else logging.ERROR)
    tqdm.set_lock(threading.RLock())  # its own holds a semaphore, which a rank that a signal ends would leak
    said = set()

    def show_once(message: Warning | str, *_: Any, **__: Any) -> None:
        if str(message) not in said:
            said.add(str(message))
            log.warning(str(message))

    warnings.showwarning = show_once
