"""This rank's micro-batches for the coming steps, made ready in a thread."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from minimind_ds.config.batch import BatchSize
from minimind_ds.data.collate import MicroBatch, collate
from minimind_ds.data.layout import Layout, fill, lay_out
from minimind_ds.data.prefetch import Prefetcher
from minimind_ds.data.sampler import Position, Step
from minimind_ds.train.cluster import Cluster
from minimind_ds.train.job import Job
from minimind_ds.train.state import RunState


@dataclass(frozen=True)
class Work:
    step: Step
    layouts: list[Layout]
    batches: list[MicroBatch]
    fill: float
    context: float


class Feed:
    def __init__(self, job: Job, cluster: Cluster) -> None:
        self.job, self.cluster = job, cluster
        self._prefetcher: Prefetcher[Work] | None = None
        self._expected: object = None

    def take(self, state: RunState, size: BatchSize) -> Work:
        """The step at the state's position. After a rollback or a new micro-batch size, prefetching starts over."""
        passed_over = list(state.guard.passed_over)
        if self._prefetcher is None or self._expected != (state.position, size, passed_over):
            self.close()
            self._prefetcher = Prefetcher(self._work(state.position, size, passed_over))
        work = self._prefetcher.take()
        self._expected = (work.step.end, size, passed_over)
        return work

    def _work(self, start: Position, size: BatchSize, passed_over: list[tuple[Position, Position]]) -> Iterator[Work]:
        job, cluster = self.job, self.cluster
        for step in job.sampler.steps(start, size.rows_per_step, passed_over):
            layouts = lay_out(step.rows, size, job.settings.batching, job.max_seq_len)
            batches = [collate(layout, job.data.train) for layout in layouts[cluster.rank]]
            if cluster.device.type == "cuda":
                # A new thread starts on GPU 0, and pinning would open a context there.
                with torch.cuda.device(cluster.device):
                    batches = [batch.pinned() for batch in batches]
            yield Work(step, layouts[cluster.rank], batches, fill(layouts), step.context)

    def close(self) -> None:
        if self._prefetcher:
            self._prefetcher.close()
