"""The results as one picture."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from minimind_ds.bench.contenders import OURS, OURS_MUON
from minimind_ds.report.charts import colour


def _bars(axes: Any, values: dict[str, float], form: str, title: str, unit: str) -> None:
    has_peers = title in ("speed", "scaling")
    colours = [colour(6 if has_peers and not label.startswith("minimind-ds") else 0) for label in values]
    axes.bar_label(axes.barh(list(values), list(values.values()), color=colours), fmt=form, padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.set(title=title, xlabel=unit)


def plot(suites: dict[str, Any], title: str, path: Path) -> None:
    """A panel for each suite, as a PNG."""
    tables = {name: suite["table"] for name, suite in suites.items() if "table" in suite}
    curves = suites.get("convergence", {}).get("curves")
    hosts = suites.get("scaling", {}).get("hosts")
    count = max(1, len(tables) + (2 if curves else 0) + (1 if hosts else 0))
    figure = Figure(figsize=(5.2 * count, 3.8), layout="constrained")
    figure.suptitle(title, parse_math=False)
    panels = iter(figure.subplots(1, count, squeeze=False)[0])
    for name, table in tables.items():
        rows = {label: row for label, row in table.items() if "error" not in row}
        rates = {label: row["tokens_per_second"] for label, row in rows.items()}
        _bars(next(panels), rates, "{:,.0f}", name, "real tokens a second")
    if hosts:
        gains = {label: row["over_one_host"] for label, row in hosts.items()}
        _bars(next(panels), gains, "{:.2f}", "scaling", "times as soon at the loss as one host")
    for key in ("tokens", "seconds") if curves else ():
        axes = next(panels)
        for label, points in curves.items():
            perplexities = [math.exp(point["valid_loss"]) for point in points]
            axes.plot(
                [point[key] for point in points],
                perplexities,
                ".-",
                label=label,
                color=colour({OURS: 1, OURS_MUON: 0}.get(label, 6)),
            )
        axes.set(xlabel=key, ylabel="validation perplexity", yscale="log", xlim=0)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.legend()
    figure.savefig(path, dpi=90)
