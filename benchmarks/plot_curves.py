"""The README's picture: the validation loss of some runs, against the tokens that they have trained on.

    python benchmarks/plot_curves.py docs/tokens-to-a-loss.png "minimind-ds=runs/ours" "MiniMind's recipe=runs/recipe"

A dotted line marks the loss that the last run ends at.
"""

from __future__ import annotations

import sys
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from minimind_ds.bench.suites import curve
from minimind_ds.report.charts import colour
from minimind_ds.run_files import METRICS, read_lines


def main(picture: str, *labelled_runs: str) -> None:
    figure = Figure(figsize=(6.4, 3), layout="constrained")
    axes = figure.subplots()
    for index, (label, _, run) in enumerate(entry.rpartition("=") for entry in labelled_runs):
        points = curve(read_lines(Path(run, METRICS)))
        tokens, losses = ([point[key] for point in points] for key in ("tokens", "valid_loss"))
        axes.plot(tokens, losses, ".-", label=label, color=colour(index))
        axes.annotate(f"{losses[-1]:.2f}", (tokens[-1], losses[-1]), xytext=(5, 2), textcoords="offset points")
    axes.axhline(losses[-1], color=colour(index), linestyle=":", linewidth=1)
    axes.margins(0.08)
    axes.set(xlabel="training tokens", ylabel="validation loss", xlim=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
