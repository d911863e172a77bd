"""Line charts as SVG that can stand inside a page."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from typing import cast

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator
from numpy.typing import NDArray

from minimind_ds.config.units import show_count

COLOURS: tuple[str, ...] = ("#1f6feb", "#d9480f", "#2b8a3e", "#862e9c", "#0b7285", "#c2255c", "#5c5f66", "#e67700")
COLOURS += ("#74a9f5", "#7b3f00", "#82c91e", "#1c2128")
MAX_POINTS, MAX_TICKS, LOG_SCALE_RATIO = 500, 7, 4
Curve = tuple[NDArray[np.float64], NDArray[np.float64]]


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def thinned(values: NDArray[np.float64]) -> list[float]:
    """Means of neighbours, so that a page stays small however long the run."""
    return [float(part.mean()) for part in np.array_split(values, min(len(values), MAX_POINTS))]


def svg_chart(curves: Sequence[Curve], x_label: str, from_zero: bool = False) -> str:
    """One chart of all `curves`."""
    axes = _axes(x_label)
    for index, (xs, ys) in enumerate(curves):
        if len(xs):
            marker = "o" if len(xs) < 25 else ""
            axes.plot(thinned(xs), thinned(ys), color=colour(index), linewidth=1.3, marker=marker, ms=3)
    if from_zero:
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return _as_svg(axes)


def svg_sweep(lines: Sequence[Mapping[float, list[float]]], x_label: str) -> str:
    """Each line has the seeds' losses at some values of a setting. It joins their means, and shows each as a dot."""
    axes, values = _axes(x_label), sorted({value for line in lines for value in line})
    for index, line in enumerate(lines):
        xs = sorted(line)
        axes.plot(xs, [np.mean(line[x]) for x in xs], color=colour(index), linewidth=1.3)
        dots = [(x, loss) for x in xs for loss in line[x]]
        axes.plot(*zip(*dots, strict=True), "o", color=colour(index), ms=3)
    if values[0] > 0 and values[-1] >= LOG_SCALE_RATIO * values[0]:
        axes.set_xscale("log")
        axes.minorticks_off()
    ticks = values[:: -(-len(values) // MAX_TICKS)]
    axes.set_xticks(ticks, [show_count(value) if value >= 10_000 else f"{value:g}" for value in ticks])
    return _as_svg(axes)


def _axes(x_label: str) -> Axes:
    axes = Figure(figsize=(4.4, 2.7)).add_axes((0.15, 0.18, 0.8, 0.76))
    axes.set_xlabel(x_label, fontsize=9, parse_math=False)
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.tick_params(labelsize=8)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _as_svg(axes: Axes) -> str:
    text, figure = io.StringIO(), cast(Figure, axes.figure)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return "<svg" + text.getvalue().partition("<svg")[2]
