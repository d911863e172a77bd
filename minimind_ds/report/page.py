"""One self-contained HTML page on one or several runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

import jinja2

from minimind_ds.files import atomic_file
from minimind_ds.report.charts import colour, svg_chart, svg_sweep
from minimind_ds.report.comparison import MEASURES, Comparison
from minimind_ds.report.run_view import RunView

OTHER_HELD_OUT = (
    "These runs hold out different data, so their validation figures do not compare. "
    "Give them one --valid, or use `minimind-ds eval` on one file."
)
# Each metric's title. One that ends in % shows a share, and one that ends in GB shows bytes.
CHARTS = {
    "loss": "Training loss",
    "valid_loss": "Validation loss",
    "valid_bits_per_byte": "Validation bits per byte",
    "balance_loss": "Balance loss: 1 is even",
    "router_entropy": "Router entropy: 0 is certain",
    "grad_norm": "Gradient norm, before clipping",
    "lr": "Learning rate",
    "tokens_per_second": "Tokens a second",
    "memory_bytes": "Peak memory, GB",
    "fill": "Fill, %",
    "data_wait": "Waiting for data, %",
    "flops_share": "Share of peak FLOPs, %",
    "loss_scale": "fp16 loss scale",
}
UNIT_FACTORS = {"%": 100, "GB": 1e-9}
# These hardly change, so an axis that fitted their range would make noise look like trouble.
FROM_ZERO = {"tokens_per_second", "memory_bytes", "fill", "data_wait", "flops_share"}
NOT_CHARTED = {"step", "tokens", "seconds", "context", "communication", "skipped", "valid_perplexity"}


def first_table(runs: Sequence[RunView]) -> dict[str, list[str]]:
    """Each run's value, for the figures that any of them has."""
    headlines = [run.headline() for run in runs]
    table = {name: [headline[name] for headline in headlines] for name in headlines[0]}
    return {name: values for name, values in table.items() if set(values) != {"-"}}


def _held_out_files(run: RunView) -> tuple[str, ...]:
    settings = run.info.get("settings", {})
    return tuple(Path(name).name for name in settings.get("valid") or settings.get("data") or [])


def comparison_warnings(runs: Sequence[RunView]) -> list[str]:
    """Why these runs' losses cannot be read side by side, if they cannot."""

    def differ(key: str) -> bool:
        return len({run.info[key] for run in runs if run.info.get(key)}) > 1

    if differ("tokenizer_fingerprint"):
        warning = "These runs have different tokenizers, so their losses and perplexities do not compare."
        # Their fingerprints differ with the tokenizer, so only the files' names tell.
        if len(set(map(_held_out_files, runs))) > 1:
            return [warning, OTHER_HELD_OUT]
        return [f"{warning} Bits per byte do, on the same validation text."]
    warnings = []
    if differ("objective"):
        warnings.append("These runs have different objectives, so their training losses do not compare.")
    if differ("data_fingerprint"):
        warnings.append("These runs train on different data, so their training losses do not compare.")
    if differ("valid_fingerprint"):
        warnings.append(OTHER_HELD_OUT)
    return warnings


def _chart_titles(runs: Sequence[RunView]) -> dict[str, str]:
    """The objectives' own, the usual ones, and then whatever else was logged, such as each reward's or source's."""
    own = {key: title for run in runs for key, title in run.info.get("charts", run.objective.charts).items()}
    held_out = {f"valid_{key}": f"Validation {title[0].lower()}{title[1:]}" for key, title in own.items()}
    titles = own | dict(list(held_out.items())[:2]) | CHARTS
    for key in sorted({key for run in runs for key in run.metrics} - titles.keys() - NOT_CHARTED):
        name = key.removeprefix("valid_")
        if name not in own and name not in CHARTS:
            titles[key] = key.replace("valid_", "Validation ", 1).replace("/", " of ", 1)
    return titles


def write_report(folders: Sequence[Path], out: Path) -> list[RunView]:
    """Write the page to `out`, and return the runs as read."""
    runs = [RunView.read(folder) for folder in folders]
    charts = {}
    for key, title in _chart_titles(runs).items():
        curves = [run.curve(key, UNIT_FACTORS.get(title.rpartition(", ")[2], 1)) for run in runs]
        if any(len(xs) for xs, _ in curves):
            charts[title] = svg_chart(curves, "tokens", from_zero=key in FROM_ZERO)
    comparison = Comparison(runs)
    sweeps = {
        f"Final {MEASURES[comparison.measure]} by {name}": (svg_sweep(list(lines.values()), name), list(lines))
        for name, lines in comparison.sweeps().items()
    }
    names = sorted({name for run in runs for name in run.info.get("settings", {})})
    settings = {name: [str(run.info.get("settings", {}).get(name)) for run in runs] for name in names}
    source = Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True).from_string(source)
    with atomic_file(out) as partial:
        page = template.render(
            runs=runs,
            table=first_table(runs),
            comparison=comparison.table() if len(runs) > 1 else None,
            sweeps=sweeps,
            charts=charts,
            settings=settings,
            colour=colour,
            warnings=comparison_warnings(runs),
        )
        partial.write_text(page, encoding="utf-8", errors="replace")
    return runs


def leave_report(folder: Path, warn: Callable[[str], None]) -> None:
    """At the end of a run, whose outcome a failure here must not change."""
    try:
        write_report([folder], folder / "report.html")
    except Exception as error:
        warn(f"cannot write {folder / 'report.html'} ({error}); `minimind-ds report` tries again")
