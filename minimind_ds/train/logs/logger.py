"""A run's record as it is made: metrics.jsonl, events.jsonl, the trackers and the progress line."""

from __future__ import annotations

import math
import time
from collections import deque
from contextlib import suppress
from statistics import median_low
from typing import Any

from minimind_ds.config.units import show_seconds
from minimind_ds.data.sample.packing import LENGTH
from minimind_ds.objectives.balance import EXPERT_LOAD, load_table, without_loads
from minimind_ds.run_files import ABANDONED
from minimind_ds.runs.spec import RunSpec
from minimind_ds.runs.state import RunState
from minimind_ds.train.evaluator import Evaluation
from minimind_ds.train.logs.console import Console
from minimind_ds.train.logs.run_folder import RunFolder
from minimind_ds.train.logs.trackers import Trackers
from minimind_ds.train.step import StepResult

RECENT_STEPS = 20
STEPS_BETWEEN_WARNINGS = 100
FIRST_NORM_WARNING = 6  # the steps before it have large gradients in healthy runs too
SHOWN_DOCUMENTS = 12


def _step_metrics(result: StepResult) -> dict[str, Any]:
    """docs/contributing/formats.md describes the keys."""
    metrics: dict[str, Any] = {
        **without_loads(result.means),
        "grad_norm": result.grad_norm,
        "lr": result.rate,
        "tokens": result.step.targets,
        "tokens_per_second": result.step.targets / result.seconds,
        "fill": result.fill,
        "memory_bytes": result.memory_bytes,
        "data_wait": result.data_wait_seconds / result.seconds,
        "communication": result.communication_seconds / result.seconds,
        "sent_bytes": result.sent_bytes,
        "context": result.step.context,
    }
    if loads := load_table(result.means):
        metrics[EXPERT_LOAD] = loads
    if result.loss_scale is not None:
        metrics["loss_scale"] = result.loss_scale
    if result.is_skipped:
        metrics["skipped"] = "non_finite"
    return metrics


def _evaluation_metrics(evaluation: Evaluation) -> dict[str, float]:
    return {f"valid_{name}": value for name, value in evaluation.metrics.items()}


class RunLogger:
    """Only rank 0 has a folder and a screen; on the other ranks all this does nothing."""

    def __init__(self, folder: RunFolder | None, console: Console, spec: RunSpec, peak_flops: float | None) -> None:
        """`peak_flops` is that of all the run's cards together, where it is known."""
        self._folder = folder
        self._console = console
        self._settings = spec.config.settings
        self._schedule = spec.job.schedule
        self._shape = spec.start.shape
        self._objective = spec.job.method.objective
        self._peak_flops = peak_flops
        self._step = 0
        self.last_step = self._schedule.total_steps  # for the progress line
        self._trackers: Trackers | None = None
        self._recent_seconds: deque[float] = deque(maxlen=RECENT_STEPS)
        self._started = time.monotonic()
        self._next_norm_warning, self._next_objective_warning = FIRST_NORM_WARNING, 0

    def set_step(self, step: int) -> None:
        """The step that events belong to from now on."""
        self._step = step

    def event(self, kind: str, message: str) -> None:
        """Add a line to events.jsonl."""
        if self._folder:
            event = {"step": self._step, "time": round(time.time()), "kind": kind, "message": message}
            self._folder.events.append(event)

    def announce(self, kind: str, message: str) -> None:
        """An event that also goes to the screen."""
        self._console.say(message)
        self.event(kind, message)

    def warn(self, message: str) -> None:
        """It goes to the screen, which passes warnings on to events.jsonl."""
        self._console.warn(message)

    def continue_from(self, step: int) -> None:
        """Begin to record after `step`, and put any later steps aside."""
        self._step = step
        if self._folder:
            last = self._folder.metrics.rewind(step, keep_in=self._folder.path / ABANDONED)
            self._started = time.monotonic() - (last["seconds"] if last else 0)
            self.close()
            names = self._settings.report_to
            self._trackers = Trackers(names, self._folder.path, self._folder.info, step + 1, self.warn)

    def warn_of_bad_step(self, state: RunState, result: StepResult) -> None:
        """Name a step that was skipped, or whose gradient was large."""
        if state.step >= self._next_objective_warning and (amiss := self._objective.step_warning(result.means)):
            self._next_objective_warning = state.step + STEPS_BETWEEN_WARNINGS
            self.warn(f"in step {state.step} {amiss}")
        if result.grad_norm is None:
            documents = list(map(str, result.step.example_ids))
            self.event("documents", " ".join(documents))
            self.warn(
                f"step {state.step} is not finite and changes no weight ({state.guard.non_finite_steps} so far). "
                f"Its documents, all listed in events.jsonl: {', '.join(documents[:SHOWN_DOCUMENTS])}"
            )
        elif (
            result.grad_norm > (self._settings.grad_norm_warning or math.inf) and state.step >= self._next_norm_warning
        ):
            self._next_norm_warning = state.step + STEPS_BETWEEN_WARNINGS
            self.warn(
                f"step {state.step} has a gradient norm of {result.grad_norm:.3g}. "
                "That is harmless while the loss falls. If the loss rises, lower --lr."
            )

    def record(self, state: RunState, result: StepResult, evaluation: Evaluation | None) -> None:
        """Add the step that led to `state`."""
        if not self._folder or not self._trackers:
            return
        record = {"step": state.step, **_step_metrics(result)}
        if evaluation:
            record |= _evaluation_metrics(evaluation)
        record["seconds"] = round(time.monotonic() - self._started, 3)
        if self._peak_flops:
            positions = int(result.step.pieces[:, LENGTH].sum())  # a prompt is computed too, though it is no target
            flops = positions / result.seconds * self._shape.flops_per_token(record["context"])
            record["flops_share"] = flops / self._peak_flops
        self._folder.metrics.append(record)
        self._trackers.log(record, evaluation.sample if evaluation else None)
        self._recent_seconds.append(result.seconds)
        self._show_progress(state, record, result.means)
        if evaluation:
            self._show_evaluation(state, evaluation)

    def amend(self, state: RunState, evaluation: Evaluation | None) -> None:
        """Add an evaluation to the last step, whose own was cut short by a stop; or record the start's."""
        if not evaluation or not self._folder or not self._trackers:
            return
        metrics = _evaluation_metrics(evaluation)
        if state.step == 0:  # metrics.jsonl has one line for each step, and programs rely on that
            with suppress(OSError):
                self._folder.update(start=state.start_figures)
        elif last := self._folder.metrics.rewind(state.step):
            self._folder.metrics.rewind(last["step"] - 1)
            self._folder.metrics.append(last | metrics)
        self._trackers.log({"step": state.step, **metrics}, evaluation.sample)
        self._show_evaluation(state, evaluation)

    def flush(self) -> None:
        """Make the metrics so far durable."""
        if self._folder:
            self._folder.metrics.flush(durably=True)

    def close(self) -> None:
        if self._trackers:
            self._trackers.close()
            self._trackers = None
        self._console.close()

    def _show_progress(self, state: RunState, record: dict[str, Any], metrics: dict[str, float]) -> None:
        steps_left = 0 if self._schedule.is_over(state) else max(1, self.last_step - state.step)
        seconds_left = steps_left * median_low(self._recent_seconds)
        line = f"{'  '.join(self._objective.headline(metrics))}  {record['tokens_per_second']:,.0f} tokens/s"
        line += f"  {show_seconds(seconds_left)} left"
        if price := self._settings.price_per_hour:
            line += f"  cost {price * (record['seconds'] + seconds_left) / 3600:,.2f} in all"
        is_first_or_last = len(self._recent_seconds) <= 2 or not steps_left
        self._console.progress(state.step, max(self.last_step, state.step), line, notable=is_first_or_last)

    def _show_evaluation(self, state: RunState, evaluation: Evaluation) -> None:
        metrics = evaluation.metrics
        line = f"step {state.step}: validation {', '.join(self._objective.headline(metrics))}; on {evaluation.basis}"
        by_source = [
            f"{name.partition('/')[2]} {loss:.4f}" for name, loss in metrics.items() if name.startswith("loss/")
        ]
        self._console.say(f"{line} ({', '.join(by_source)})" if by_source else line)
        if state.target_step == state.step:
            target = self._settings.target_perplexity
            self.announce("target", f"perplexity {target:g} reached at step {state.step}, {state.tokens:,} tokens")
        if evaluation.sample:
            self.event("sample", evaluation.sample)
