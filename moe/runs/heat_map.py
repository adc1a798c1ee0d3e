"""The layer-by-expert load as a picture, for wandb and for `moe report`."""

from collections.abc import Sequence

import numpy as np
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

# One scale for every run, so that pictures compare: this many doublings on either side of an even load.
_DOUBLINGS = 3
# The blue end stays light, so that a starved expert is not mistaken for a dead one.
_COLOURS = LinearSegmentedColormap.from_list("load", ["#3f8fc5", "#a6cee3", "#f4f4f2", "#f4a072", "#c01c28"])
_MOST_LAYER_TICKS = 12


def load_figure(layers: Sequence[int], counts: Sequence[Sequence[int]]) -> Figure:
    """`counts` [L, E] are the slots that each expert took in the blocks numbered `layers`."""
    load = np.asarray(counts, dtype=float)
    dead = load == 0
    with np.errstate(divide="ignore", invalid="ignore"):
        doublings = np.ma.masked_array(np.log2(load / load.mean(1, keepdims=True)), dead)

    # Each cell keeps two pixels or more, so that a lone dead expert shows.
    size = max(6.0, 1.6 + load.shape[1] / 50), max(min(1.7 + 0.15 * len(layers), 4.5), 1 + len(layers) / 50)
    figure = Figure(figsize=size, dpi=120, layout="constrained")
    axes = figure.subplots()
    colours = _COLOURS.with_extremes(bad="black")
    image = axes.imshow(doublings, colours, vmin=-_DOUBLINGS, vmax=_DOUBLINGS, aspect="auto", interpolation="none")
    axes.set(xlabel="expert", ylabel="layer")
    axes.set_title(f"{dead.sum():,} of {dead.size:,} experts dead (black)", loc="left", fontsize=10)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 4, 5, 10], min_n_ticks=1))
    rows = range(0, len(layers), -(-len(layers) // _MOST_LAYER_TICKS))
    axes.set_yticks(rows, [str(layers[row]) for row in rows])
    axes.spines[:].set_visible(False)  # they would cover the first and the last expert

    bar = figure.colorbar(image, label="load / even load", extend="both", pad=0.02, aspect=5 * size[1])
    ticks = range(-_DOUBLINGS, _DOUBLINGS + 1)
    bar.set_ticks(ticks, labels=[f"1/{2**-tick}" if tick < 0 else str(2**tick) for tick in ticks], fontsize=9)
    bar.ax.spines[:].set_visible(False)
    return figure
