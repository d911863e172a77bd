"""A run's record as it is made: metrics.jsonl, events.jsonl, the trackers and the progress line."""

from __future__ import annotations

import time
from collections import deque
from typing import Any

from minimind_ds.config.cards import find_card
from minimind_ds.config.units import show_seconds
from minimind_ds.train import device as devices
from minimind_ds.train.cluster import Cluster
from minimind_ds.train.console import Console
from minimind_ds.train.job import Job
from minimind_ds.train.run_folder import RunFolder
from minimind_ds.train.state import RunState
from minimind_ds.train.trackers import Trackers

RECENT_STEPS = 20


class Journal:
    """Only rank 0 has a folder; on the other ranks all this does nothing."""

    def __init__(self, job: Job, cluster: Cluster, folder: RunFolder | None, console: Console) -> None:
        self.job, self.folder, self.console = job, folder, console
        self.step = 0
        self._trackers: Trackers | None = None
        self._recent_seconds: deque[float] = deque(maxlen=RECENT_STEPS)
        self._started = time.monotonic()
        card = find_card(devices.name(cluster.device)) if cluster.device.type == "cuda" else None
        self._peak_flops = card.peak_tflops * 1e12 * cluster.size if card else None

    def event(self, kind: str, message: str) -> None:
        if self.folder:
            self.folder.events.append({"step": self.step, "time": round(time.time()), "kind": kind, "message": message})

    def announce(self, kind: str, message: str) -> None:
        self.console.say(message)
        self.event(kind, message)

    def continue_from(self, step: int) -> None:
        self.step = step
        if self.folder:
            kept = self.folder.metrics.rewind(step)
            self._started = time.monotonic() - (kept[-1]["seconds"] if kept else 0)
            self.close()
            names = self.job.settings.report_to
            self._trackers = Trackers(names, self.folder.path, self.folder.info, step + 1, self.console.warn)

    def record(self, state: RunState, figures: dict[str, Any], sample: str | None) -> None:
        if not self.folder or not self._trackers:
            return
        record = {"step": state.step, **figures, "seconds": round(time.monotonic() - self._started, 3)}
        if self._peak_flops:
            per_token = self.job.origin.shape.flops_per_token(figures["context"])
            record["flops_share"] = figures["tokens_per_second"] * per_token / self._peak_flops
        self.folder.metrics.append(record)
        self._trackers.log(record, sample)
        self._show_progress(state, record)
        self._show_evaluation(record, sample)

    def amend(self, figures: dict[str, Any], sample: str | None) -> None:
        """Add an evaluation to the last step, whose own was cut short by a stop."""
        if self.folder and self._trackers:
            if records := self.folder.metrics.rewind(self.step):
                self.folder.metrics.replace([*records[:-1], records[-1] | figures])
            self._trackers.log({"step": self.step, **figures}, sample)
            self._show_evaluation(figures, sample)

    def _show_progress(self, state: RunState, record: dict[str, Any]) -> None:
        self._recent_seconds.append(record["tokens"] / record["tokens_per_second"])
        typical = sorted(self._recent_seconds)[(len(self._recent_seconds) - 1) // 2]
        left = self.job.steps_left(state)
        line = f"loss {record['loss']:.4f}  {record['tokens_per_second']:,.0f} tokens/s"
        line += f"  {show_seconds(left * typical)} left"
        if price := self.job.settings.price_per_hour:
            line += f"  cost {price * (record['seconds'] + left * typical) / 3600:,.2f} in all"
        self.console.progress(state.step, state.step + left, line, notable=len(self._recent_seconds) <= 2 or not left)

    def _show_evaluation(self, figures: dict[str, Any], sample: str | None) -> None:
        if "valid_loss" in figures:
            self.console.say(
                f"step {self.step}: held-out loss {figures['valid_loss']:.4f}, perplexity "
                f"{figures['valid_perplexity']:,.1f}, {figures['valid_bits_per_byte']:.3f} bits a byte"
            )
        if sample:
            self.event("sample", sample)

    def flush(self) -> None:
        if self.folder:
            self.folder.metrics.flush(durably=True)

    def close(self) -> None:
        if self._trackers:
            self._trackers.close()
            self._trackers = None
        self.console.close()
