"""A run folder's figures, as a report shows them."""

from __future__ import annotations

from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from minimind_ds.buckets.address import Address
from minimind_ds.buckets.copies import fetch_folder
from minimind_ds.config.units import show_seconds
from minimind_ds.errors import InputError
from minimind_ds.model.shape import ModelShape
from minimind_ds.objectives.built_in import BY_NAME
from minimind_ds.objectives.next_token import NextToken
from minimind_ds.objectives.objective import Objective
from minimind_ds.report.charts import Curve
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

    @property
    def shape(self) -> ModelShape | None:
        """It is None before the run has recorded it."""
        with suppress(ValidationError):
            return TypeAdapter(ModelShape).validate_python(self.info.get("model"))
        return None

    def _flops(self) -> float | None:
        """Those of the matmuls of all steps. They are known only for plain training."""
        shape, is_plain = self.shape, self.objective is NextToken
        if not shape or not is_plain or self.info.get("settings", {}).get("lora_rank") or "context" not in self.metrics:
            return None
        tokens = np.nansum(self.metrics["tokens"])
        context = np.nansum(self.metrics["tokens"] * self.metrics["context"]) / max(1, tokens)
        return float(tokens * shape.flops_per_token(context))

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
            "parameters": shape.parameters if (shape := self.shape) else None,
            "flops": self._flops(),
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
