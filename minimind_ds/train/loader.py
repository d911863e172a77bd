"""This rank's micro-batches for the coming steps, made ready in a thread."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from minimind_ds.config.batch import BatchSize
from minimind_ds.config.settings import Batching
from minimind_ds.data.sample.collate import MicroBatch, collate
from minimind_ds.data.sample.examples import Readable
from minimind_ds.data.sample.layout import Layout, fill, lay_out
from minimind_ds.data.sample.sampler import Position, Range, RowOrder, Step

Item = TypeVar("Item")


class Prefetcher(Generic[Item]):
    """Keeps the next item of an endless iterator ready, and makes the one after it when it is told to."""

    def __init__(self, endless: Iterator[Item]) -> None:
        self._items = endless
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="prefetch")
        self._ahead: deque[Future[Item]] = deque()

    def work_ahead(self) -> None:
        """The thread slows down whatever else runs Python. So call this just before a wait."""
        while len(self._ahead) < 2:
            self._ahead.append(self._worker.submit(next, self._items))

    def take(self) -> Item:
        """Returns the next item, or raises the iterator's error."""
        self.work_ahead()
        return self._ahead.popleft().result()

    def next_is_sound(self) -> bool:
        """Whether `take` will give an item, and no error. It waits until that is known."""
        return self._ahead[0].exception() is None

    def close(self) -> None:
        self._worker.shutdown(cancel_futures=True)


@dataclass(frozen=True)
class StepBatches:
    """A step, and this rank's share of it."""

    step: Step
    layouts: list[Layout]
    batches: list[MicroBatch]  # one for each layout
    fill: float  # real over computed positions, on all ranks
    longest_segment: int  # in these batches


class StepLoader:
    """Lays steps out and reads their tokens, a little ahead of training."""

    def __init__(self, sampler: RowOrder, batching: Batching, rank: int, device: torch.device) -> None:
        self._sampler = sampler
        self._batching = batching
        self._rank = rank
        self._device = device
        self._prefetcher: Prefetcher[StepBatches] | None = None
        self._expected_request: object = None

    def take(self, position: Position, size: BatchSize, passed_over: list[Range]) -> StepBatches:
        """The step at `position`. After a rollback or a new micro-batch size, prefetching starts over."""
        if self._prefetcher is None or not self.expects(position, size, passed_over):
            self.close()
            self._prefetcher = Prefetcher(self._steps(position, size, passed_over))
        taken = self._prefetcher.take()
        self._expected_request = (taken.step.end, size, passed_over)
        return taken

    def work_ahead(self) -> None:
        """Reads one more step while the caller waits for the device."""
        if self._prefetcher:
            self._prefetcher.work_ahead()

    def expects(self, position: Position, size: BatchSize, passed_over: list[Range]) -> bool:
        """Whether that step is the one that comes next."""
        return self._expected_request == (position, size, passed_over)

    def next_is_sound(self) -> bool:
        """Whether the step that it expects could be read."""
        return self._prefetcher is not None and self._prefetcher.next_is_sound()

    def batches_of(self, step: Step, size: BatchSize) -> StepBatches:
        """Divide `step` among the ranks, and read this rank's share."""
        size = size.in_narrower_rows(step.narrowing)
        by_rank = lay_out(step.rows, size, self._batching, step.examples.max_seq_len, one_shape=step.planned is None)
        batches = [collate(layout, step.readable, step.style) for layout in by_rank[self._rank]]
        longest = max(int(((batch.positions + 1) * ~batch.is_padding).max()) for batch in batches)
        if self._device.type == "cuda":
            # A new thread starts on GPU 0, and pinning would open a context there.
            with torch.cuda.device(self._device):
                batches = [batch.pinned() for batch in batches]
        return StepBatches(step, by_rank[self._rank], batches, fill(by_rank), longest)

    def close(self) -> None:
        if self._prefetcher:
            self._prefetcher.close()

    def _planned(self, step: Step, size: BatchSize) -> StepBatches:
        """Prompts have no batches: their objective makes another step from them."""
        return self.batches_of(step, size) if isinstance(step.examples, Readable) else StepBatches(step, [], [], 0, 0)

    def _steps(self, start: Position, size: BatchSize, passed_over: list[Range]) -> Iterator[StepBatches]:
        for step in self._sampler.steps(start, size.rows_per_step, passed_over):
            yield self._planned(step, size)
