"""One self-contained HTML page on one or several runs."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from minimind_ds.buckets.address import Address
from minimind_ds.buckets.copies import fetch_folder
from minimind_ds.config.units import show_seconds
from minimind_ds.errors import InputError
from minimind_ds.files import atomic_file
from minimind_ds.objectives.built_in import BY_NAME
from minimind_ds.objectives.objective import Objective
from minimind_ds.report.charts import Curve, colour, svg_chart
from minimind_ds.report.diagnosis import collapsed_experts, diagnose
from minimind_ds.run_files import EVENTS, METRICS, RUN, Columns, Record, as_columns, each_record, read_run, series

SHOWN_EVENTS, SHOWN_SAMPLES = 100, 5
LOAD_STEPS = 20
MAIN_METRICS = (
    "loss",
    "valid_loss",
    "valid_perplexity",
    "valid_bits_per_byte",
    "valid_reward_accuracy",
    "valid_reward",
)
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


@dataclass(frozen=True)
class RunView:
    """A run folder, as the report shows it."""

    folder: Path | str  # or its address in a bucket
    info: dict[str, Any]
    metrics: Columns
    events: list[Record]
    expert_load: list[list[float]]  # [layers][experts], over the latest steps

    @classmethod
    def read(cls, folder: Path) -> RunView:
        address = Address.of(folder)
        name = str(address) if address else folder
        if address:
            folder = fetch_folder(address, [METRICS, EVENTS])
            if not (folder / RUN).is_file():
                raise InputError(f"{address} is not a run of minimind-ds")
        events = [event for event in each_record(folder / EVENTS) if "kind" in event]
        loads: deque[list[list[float]]] = deque(maxlen=LOAD_STEPS)

        def without_load(record: Record) -> Record:
            if load := record.pop("expert_load", None):
                loads.append(load)
            return record

        metrics = as_columns(map(without_load, each_record(folder / METRICS)))
        return cls(name, read_run(folder), metrics, events, np.mean(loads, axis=0).tolist() if loads else [])

    @property
    def objective(self) -> type[Objective]:
        """A user's own is known only by its figures."""
        return BY_NAME.get(self.info.get("objective", ""), Objective)  # type: ignore[type-abstract]

    @property
    def troubles(self) -> list[tuple[str, str]]:
        """Each with its evidence and remedy."""
        settings, troubles = self.info.get("settings", {}), []
        if self.info.get("status") == "failed":
            troubles.append(("Failed", str(self.info.get("message"))))
        elif self.info.get("worse"):
            troubles.append(("The model got worse", f"In this run {self.info.get('outcome')}."))
        elif self.info.get("shortfall"):
            troubles.append(("More to gain", f"In short, {self.info['shortfall']}"))
        norm_threshold, batching = settings.get("grad_norm_warning", 10.0), settings.get("batching", "packed")
        troubles += diagnose(self.metrics, self.objective, norm_threshold, batching)
        return [*troubles, *collapsed_experts(self.expert_load)]

    def curve(self, key: str, factor: float) -> Curve:
        """A metric against tokens."""
        if key not in self.metrics or "tokens" not in self.metrics:
            return np.zeros(0), np.zeros(0)
        has_value = ~np.isnan(self.metrics[key])
        tokens, values = np.nancumsum(self.metrics["tokens"])[has_value], self.metrics[key][has_value]
        if (start := self.start.get(key.removeprefix("valid_"))) is not None and key.startswith("valid_"):
            tokens, values = np.append(0, tokens), np.append(start, values)
        return tokens, values * factor

    @property
    def start(self) -> dict[str, float]:
        """The validation figures before step 1, if the run began with a model."""
        return dict(self.info.get("start") or {})

    def summary(self) -> dict[str, Any]:
        """Returns the latest value of the main metrics for `report --json`, and None for those that the run lacks."""
        latest = {key: float(values[-1]) if len(values := series(self.metrics, key)) else None for key in MAIN_METRICS}
        rates = series(self.metrics, "tokens_per_second")
        return latest | {
            "status": self.info.get("status", "starting"),
            "step": int(series(self.metrics, "step").max(initial=0)),
            "tokens": int(series(self.metrics, "tokens").sum()),
            "seconds": float(series(self.metrics, "seconds").max(initial=0)),
            "tokens_per_second": float(np.median(rates)) if len(rates) else 0.0,
            "start": self.start or None,
            "held_out_examples": self.info.get("held_out_examples"),
            "worse": bool(self.info.get("worse")),
        }

    def headline(self) -> dict[str, str]:
        """The run's line in the first table, with a dash for what it lacks."""
        figures, best = self.summary(), self.best_step()

        def shown(key: str, style: str) -> str:
            if figures[key] is None:
                return "-"
            start = self.start.get(key.removeprefix("valid_")) if key.startswith("valid_") else None
            return format(figures[key], style) + ("" if start is None else f" (from {start:{style}})")

        return {
            "status": figures["status"],
            "step": shown("step", ","),
            "tokens": shown("tokens", ","),
            "time": show_seconds(figures["seconds"]),
            "tokens/s": shown("tokens_per_second", ",.0f"),
            "loss": shown("loss", ".4f"),
            "validation loss": shown("valid_loss", ".4f"),
            "best validation loss": f"{best[1]:.4f} at step {best[0]:,}" if best else "-",
            "validation examples": shown("held_out_examples", ","),
            "perplexity": shown("valid_perplexity", ",.1f"),
            "bits a byte": shown("valid_bits_per_byte", ".3f"),
            "validation accuracy": shown("valid_reward_accuracy", ".1%"),
            "validation reward": shown("valid_reward", ".3f"),
        }

    def best_step(self) -> tuple[int, float] | None:
        """The step of RUN/best and its validation loss, unless it is the last that was evaluated."""
        losses = series(self.metrics, "valid_loss")
        if not len(losses):
            return None
        steps = self.metrics["step"][~np.isnan(self.metrics["valid_loss"])]
        best = int(steps[losses.argmin()]), float(losses.min())
        if self.info.get("status") != "running" and self.info.get("best_step") is not None:
            best = self.info["best_step"], self.info["best_valid_loss"]  # the run knows of the start, and of harm
        return None if best[0] == steps[-1] else best

    def samples(self) -> list[Record]:
        """The latest sample texts. They hold users' data, so they are shown only if the run was told to log them."""
        if not self.info.get("settings", {}).get("log_samples"):
            return []
        return [event for event in self.events if event["kind"] == "sample"][-SHOWN_SAMPLES:]

    def incidents(self) -> list[Record]:
        """The latest other events."""
        return [event for event in self.events if event["kind"] not in ("sample", "documents")][-SHOWN_EVENTS:]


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
    names = sorted({name for run in runs for name in run.info.get("settings", {})})
    settings = {name: [str(run.info.get("settings", {}).get(name)) for run in runs] for name in names}
    source = Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True).from_string(source)
    with atomic_file(out) as partial:
        page = template.render(
            runs=runs,
            table=first_table(runs),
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
