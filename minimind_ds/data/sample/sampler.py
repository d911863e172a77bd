"""Fix each step's examples from the data, the seed, the position and the step size, and from nothing else.

An epoch is a shuffle, cut into windows. A window is packed into rows only when it is reached, so any position of any
corpus is quick to find. A step is the next few rows.
"""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from minimind_ds.config.batch import ceil_div
from minimind_ds.data.sample.examples import USUAL, Examples, Plannable, Readable, Style
from minimind_ds.data.sample.packing import EXAMPLE, LENGTH, Pieces, Rows, pack, permuted
from minimind_ds.data.sample.transform import Occasion, Transform, Transformed

WINDOW_SIZE = 16384
# Raise this whenever the same data and seed would give other rows. A resumed run then finds its place anew.
ORDER_VERSION = 3


class Position(NamedTuple):
    """A place in the endless order of rows."""

    epoch: int = 0
    window: int = 0
    row: int = 0


Range = tuple[Position, Position]  # from the first, up to but without the second


@dataclass(frozen=True)
class Step:
    """The rows of one optimizer step, on all ranks together."""

    examples: Plannable  # what the rows' pieces are of
    rows: list[Pieces]
    targets: int
    start: Position
    end: Position
    style: Style = USUAL
    steps_done: int = 0  # before this one. An evaluation leaves it at 0, so that its metrics compare.
    # For a step that an objective has made from the sampler's: that one, and what was measured on the way.
    planned: Step | None = None
    metrics: dict[str, float] = field(default_factory=dict)

    @property
    def readable(self) -> Readable:
        """Its examples, for a step that has tokens."""
        assert isinstance(self.examples, Readable)
        return self.examples

    @property
    def pieces(self) -> Pieces:
        return np.concatenate(self.rows)

    @property
    def narrowing(self) -> int:
        """How many of its rows fit into one of the run's. An objective may have packed narrower ones."""
        return (self.planned or self).examples.max_seq_len // self.examples.max_seq_len

    @property
    def example_ids(self) -> list[int]:
        return sorted(set((self.planned or self).pieces[:, EXAMPLE].tolist()))

    @property
    def context(self) -> float:
        """How many positions a token attends to, on average."""
        lengths = self.pieces[:, LENGTH]
        return float((lengths * (lengths + 1)).sum() / 2 / lengths.sum())


def skip_past(position: Position, ranges: Sequence[Range]) -> Position:
    """The first position from `position` on that lies in none of `ranges`."""
    for start, end in sorted(ranges):
        if start <= position < end:
            position = end
    return position


class RowOrder(ABC):
    """The order in which a run meets its rows. Every rank works out the same one, with no communication."""

    has_epochs = True  # whether a position's epoch ever moves on

    def __init__(
        self, examples: Plannable, targets_per_epoch: int, seed: int, windows: int, window_targets: float
    ) -> None:
        self.examples = examples
        self.targets_per_epoch = targets_per_epoch
        self.seed = seed
        self._window_targets = window_targets  # on average
        self.windows = windows  # in an epoch
        self._latest: tuple[tuple[int, int], Rows, int] | None = None
        self._transforms: Sequence[Transform] = ()
        self._early_tokens = 0

    def with_transforms(self, transforms: Sequence[Transform], early_tokens: int = 0) -> RowOrder:
        """Returns a copy that also applies those. About `early_tokens` of its first targets count as early."""
        other = copy.copy(self)
        other._transforms, other._early_tokens = [*self._transforms, *transforms], early_tokens
        other._latest = None if transforms else self._latest
        return other

    @abstractmethod
    def _plan_window(self, epoch: int, window: int) -> Rows: ...

    def window(self, epoch: int, window: int) -> Rows:
        """The rows of one window."""
        return self._window_and_early_rows(epoch, window)[0]

    def _window_and_early_rows(self, epoch: int, window: int) -> tuple[Rows, int]:
        latest = self._latest  # read once: the prefetch thread shares it
        if latest and latest[0] == (epoch, window):
            return latest[1:]
        rows = self._plan_window(epoch, window)
        early_share = self._early_tokens / self._window_targets - (epoch * self.windows + window)
        early = round(len(rows) * min(1.0, max(0.0, early_share)))
        if early:
            first, rest = (rows.reordered(some) for some in np.split(np.arange(len(rows)), [early]))
            for transform in self._transforms:
                first = transform.of_early_rows(first, Occasion(self.seed, epoch), window)
            rows = Rows.joined([first, rest])
        self._latest = ((epoch, window), rows, early)
        return rows, early

    def rows_per_epoch(self) -> int:
        """The count is exact for one window; for more, an estimate from the first."""
        return max(1, len(self.window(0, 0)) * self.windows)

    def steps_per_epoch(self, rows_per_step: int) -> int:
        """The count is as exact as `rows_per_epoch`."""
        return ceil_div(self.rows_per_epoch(), rows_per_step)

    def digest(self, position: Position) -> str:
        """A hash of the window that `position` lies in."""
        return self.window(position.epoch, position.window).digest()

    def position_after(self, targets: int) -> Position:
        """About where a run stands once it has trained on that many targets."""
        windows, share = divmod(targets / self._window_targets, 1)
        epoch, window = divmod(int(windows), self.windows)
        return Position(epoch, window, int(share * len(self.window(epoch, window))))

    def step(self, start: Position, rows_per_step: int, limit: Position | None = None) -> Step:
        """The rows from `start` on. A step may be short: it ends with its epoch, or at `limit`."""
        position = start
        rows: list[Pieces] = []
        is_early = start.row < self._window_and_early_rows(start.epoch, start.window)[1]
        while len(rows) < rows_per_step and position != limit:
            window = self.window(position.epoch, position.window)
            end = min(len(window), position.row + rows_per_step - len(rows))
            if limit and (limit.epoch, limit.window) == (position.epoch, position.window):
                end = min(end, limit.row)
            rows += [window[row] for row in range(position.row, end)]
            if end < len(window):
                position = position._replace(row=end)
            elif position.window + 1 < self.windows:
                position = Position(position.epoch, position.window + 1)
            else:
                position = Position(position.epoch + 1)
                if rows:
                    break
        targets = int(self.examples.targets_of(np.concatenate(rows)).sum())
        examples, style = self.examples, USUAL
        occasion = Occasion(self.seed, start.epoch, is_early, None if self.has_epochs else start)
        for transform in self._transforms:
            assert isinstance(examples, Readable)
            examples, style = Transformed(examples, transform, occasion), transform.style(style, occasion)
        return Step(examples, rows, targets, start, position, style)

    def steps(self, position: Position, rows_per_step: int, passed_over: Sequence[Range] = ()) -> Iterator[Step]:
        """Steps without end. They leave out the ranges of `passed_over`."""
        while True:
            start = skip_past(position, passed_over)
            next_gap = min((gap_start for gap_start, _ in passed_over if gap_start > start), default=None)
            step = self.step(start, rows_per_step, limit=next_gap)
            yield step
            position = step.end

    def epoch_steps(self, rows_per_step: int) -> Iterator[Step]:
        """The steps of the first epoch."""
        for step in self.steps(Position(), rows_per_step):
            if step.start.epoch:
                return
            yield step


class Sampler(RowOrder):
    """One set of examples, shuffled anew for each epoch."""

    examples: Examples

    def __init__(self, examples: Examples, seed: int, window_size: int = WINDOW_SIZE) -> None:
        windows = ceil_div(examples.slots, window_size)
        super().__init__(examples, examples.targets, seed, windows, examples.targets / windows)

    def _plan_window(self, epoch: int, window: int) -> Rows:
        count, width = self.examples.slots, self.examples.max_seq_len
        places = np.arange(count * window // self.windows, count * (window + 1) // self.windows)
        pieces = self.examples.pieces_in(permuted(places, count, self.seed, epoch))
        for transform in self._transforms:
            pieces = transform.before_packing(pieces, Occasion(self.seed, epoch))
        return pack(pieces, pieces[:, LENGTH], width, self.seed, epoch, window)
