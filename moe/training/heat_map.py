"""The layer-by-expert load as a picture, for wandb and for `moe report`."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure


def load_figure(layers: Sequence[int], counts: Sequence[Sequence[int]]) -> Figure:
    """`counts` [L, E] are the slots that each expert took in the blocks numbered `layers`."""
    load = np.asarray(counts, dtype=float)
    figure = Figure()
    figure.subplots().imshow(load / load.mean(1, keepdims=True), aspect="auto")
    return figure
