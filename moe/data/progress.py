"""The bar of a pass over the corpus."""

import sys

from tqdm import tqdm


def progress_bar(title: str, size: int) -> tqdm:
    """It appears after a second, and a log file gets it twice a minute."""
    return tqdm(
        desc=title, total=size, unit="B", unit_scale=True, delay=1, mininterval=0.2 if sys.stderr.isatty() else 30
    )
