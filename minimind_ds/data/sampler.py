"""Fix each step's documents from the data, the seed, the position and the step size, and from nothing else."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from minimind_ds.config.batch import ceil_div
from minimind_ds.data.documents import Documents
from minimind_ds.data.packing import DOCUMENT, LENGTH, Pieces, Rows, cut, pack
from minimind_ds.data.shuffle import permuted

WINDOW_DOCUMENTS = 16384


class Position(NamedTuple):
    epoch: int = 0
    window: int = 0
    row: int = 0


@dataclass(frozen=True)
class Step:
    rows: list[Pieces]
    targets: int
    start: Position
    end: Position

    @property
    def documents(self) -> list[int]:
        return sorted(set(np.concatenate(self.rows)[:, DOCUMENT].tolist()))

    @property
    def context(self) -> float:
        """How many positions a token attends to, on average."""
        lengths = np.concatenate(self.rows)[:, LENGTH]
        return float((lengths * (lengths + 1)).sum() / 2 / lengths.sum())


class Sampler:
    def __init__(self, documents: Documents, seed: int, window_documents: int = WINDOW_DOCUMENTS) -> None:
        self.documents, self.seed = documents, seed
        self.windows = ceil_div(documents.count, window_documents)
        self._latest: tuple[tuple[int, int], Rows] | None = None

    def window(self, epoch: int, window: int) -> Rows:
        latest = self._latest  # read once: the prefetch thread shares it
        if latest and latest[0] == (epoch, window):
            return latest[1]
        count, width = self.documents.count, self.documents.max_seq_len
        places = np.arange(count * window // self.windows, count * (window + 1) // self.windows)
        chosen = self.documents.stored(permuted(places, count, self.seed, epoch))
        pieces = cut(chosen, self.documents.lengths(chosen), width)
        rows = pack(pieces, pieces[:, LENGTH], width, self.seed, epoch, window)
        self._latest = ((epoch, window), rows)
        return rows

    def steps_per_epoch(self, rows_per_step: int) -> int:
        """Exact for one window; for more, an estimate from the first."""
        return max(1, ceil_div(len(self.window(0, 0)) * self.windows, rows_per_step))

    def digest(self, position: Position) -> str:
        return self.window(position.epoch, position.window).digest()

    def step(self, start: Position, rows_per_step: int) -> Step:
        """The next rows. A step ends with its epoch, so an epoch's last one may be short."""
        epoch, window, row = start
        rows: list[Pieces] = []
        while len(rows) < rows_per_step and not (rows and (window, row) == (0, 0)):
            planned = self.window(epoch, window)
            end = min(len(planned), row + rows_per_step - len(rows))
            rows += [planned[index] for index in range(row, end)]
            row = end
            if row == len(planned):
                epoch, window, row = (epoch + 1, 0, 0) if window + 1 == self.windows else (epoch, window + 1, 0)
        return Step(rows, self.documents.count_targets(np.concatenate(rows)), start, Position(epoch, window, row))

    def steps(
        self, position: Position, rows_per_step: int, passed_over: Sequence[tuple[Position, Position]] = ()
    ) -> Iterator[Step]:
        """Steps without end. None starts inside a (start, end) range of `passed_over`."""
        while True:
            step = self.step(self.beyond(position, passed_over), rows_per_step)
            yield step
            position = step.end

    @staticmethod
    def beyond(position: Position, passed_over: Sequence[tuple[Position, Position]]) -> Position:
        for start, end in sorted(passed_over):
            if start <= position < end:
                position = end
        return position

    def epoch_steps(self, rows_per_step: int) -> Iterator[Step]:
        for step in self.steps(Position(), rows_per_step):
            if step.start.epoch:
                return
            yield step
