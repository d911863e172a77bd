"""Line charts as SVG that can stand inside a page."""

from __future__ import annotations

import io
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator
from numpy.typing import NDArray

COLOURS = ("#1f6feb", "#d9480f", "#2b8a3e", "#862e9c", "#0b7285", "#c2255c", "#5c5f66", "#e67700")
MAX_POINTS = 500
Curve = tuple[NDArray[np.float64], NDArray[np.float64]]


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def thinned(values: NDArray[np.float64]) -> list[float]:
    """Means of neighbours, so that a page stays small however long the run."""
    return [float(part.mean()) for part in np.array_split(values, min(len(values), MAX_POINTS))]


def svg_chart(curves: Sequence[Curve], x_label: str, from_zero: bool = False) -> str:
    """One chart of all `curves`."""
    figure = Figure(figsize=(4.4, 2.7))
    axes = figure.add_axes((0.15, 0.18, 0.82, 0.76))
    for index, (xs, ys) in enumerate(curves):
        if len(xs):
            marker = "o" if len(xs) < 25 else ""
            axes.plot(thinned(xs), thinned(ys), color=colour(index), linewidth=1.3, marker=marker, ms=3)
    if from_zero:
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    axes.set_xlabel(x_label, fontsize=9)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.tick_params(labelsize=8)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return "<svg" + text.getvalue().partition("<svg")[2]
