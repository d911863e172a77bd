"""Several sources in one order of rows, each with its share of the targets.

Every source has an endless order of its own, in which it repeats. A window of the mixture takes the next stretch of
each, and deals their rows out evenly. As with one source, a window needs nothing of the windows before it.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import cast

import numpy as np

from minimind_ds.data.sample.examples import Examples, Ids, Readable, Segment
from minimind_ds.data.sample.packing import EXAMPLE, LENGTH, Piece, Pieces, Rows, pack, permuted
from minimind_ds.data.sample.sampler import RowOrder

# A window has about as many targets as this many full rows. Then chance moves a share by under 0.5 points.
WINDOW_ROWS = 8192
# An example's id in the mixture is its source's number times this, plus its own id.
SOURCE_STRIDE = 10**12
MIN_PACKED_ROWS = 16


class Mixture:
    """Reads the pieces of several sources, which have one row length."""

    def __init__(self, sources: Sequence[Examples]) -> None:
        self.sources = sources
        self.max_seq_len = sources[0].max_seq_len

    def read(self, piece: Piece) -> list[Segment]:
        number, example = divmod(piece.example, SOURCE_STRIDE)
        return cast(Readable, self.sources[number]).read(piece._replace(example=example))

    def targets_of(self, pieces: Pieces) -> Ids:
        numbers, own_pieces = pieces[:, EXAMPLE] // SOURCE_STRIDE, pieces.copy()
        own_pieces[:, EXAMPLE] %= SOURCE_STRIDE
        targets = np.zeros(len(pieces), np.int64)
        for number, source in enumerate(self.sources):
            targets[numbers == number] = source.targets_of(own_pieces[numbers == number])
        return targets


class MixtureSampler(RowOrder):
    """Its first epoch never ends. For a run's length, an epoch is as many targets as the sources have together."""

    has_epochs = False

    def __init__(self, sources: Sequence[Examples], shares: Sequence[float], seed: int) -> None:
        targets, window_targets = sum(source.targets for source in sources), WINDOW_ROWS * sources[0].max_seq_len
        super().__init__(Mixture(sources), targets, seed, sys.maxsize, window_targets)
        self._sources = sources
        # Exact fractions, so that every machine cuts the windows at the same slots.
        self._slots_per_window = [
            Fraction(share) * window_targets * source.slots / source.targets
            for source, share in zip(sources, shares, strict=True)
        ]

    def rows_per_epoch(self) -> int:
        rows = self.window(0, 0)
        return max(1, len(rows) * self.targets_per_epoch // int(self.examples.targets_of(rows.pieces).sum()))

    def _plan_window(self, epoch: int, window: int) -> Rows:
        parts = [self._rows_of_source(number, window) for number in range(len(self._sources))]
        # Each row is placed by how far through its source's targets it lies, so any stretch has the window's shares.
        places = []
        for rows in parts:
            targets_before = np.append(0, np.cumsum(self.examples.targets_of(rows.pieces)))[rows.bounds]
            places.append((targets_before[:-1] + targets_before[1:]) / (2 * max(1, targets_before[-1])))
        return Rows.joined(parts).reordered(np.argsort(np.concatenate(places), kind="stable"))

    def _rows_of_source(self, number: int, window: int) -> Rows:
        """Each pass is packed by itself, or a row could hold the same example twice.

        A tiny source would then leave its rows nearly empty, and take minutes to pack. So its passes go in bundles.
        """
        source = self._sources[number]
        passes, parts, at_once = self._passes(number, window), [], 1
        if source.slots < MIN_PACKED_ROWS * source.max_seq_len:
            whole = source.pieces_in(np.arange(source.slots))
            at_once = max(1, MIN_PACKED_ROWS * source.max_seq_len // int(whole[:, LENGTH].sum()))
        while bundle := list(itertools.islice(passes, at_once)):
            first_repeat = bundle[0][0]
            # Packing shuffles the rows, so only a part of a pass, or a pass alone, needs a shuffle of its own.
            slots = [
                places
                if len(places) == source.slots and at_once > 1
                else permuted(places, source.slots, self.seed, number, repeat)
                for repeat, places in bundle
            ]
            pieces = source.pieces_in(np.concatenate(slots))
            pieces[:, EXAMPLE] += number * SOURCE_STRIDE
            parts.append(pack(pieces, pieces[:, LENGTH], source.max_seq_len, self.seed, number, first_repeat, window))
        return Rows.joined(parts)

    def _passes(self, number: int, window: int) -> Iterator[tuple[int, Ids]]:
        """The window's stretch of a source's endless order: each pass's number, and the places in it."""
        slots = self._sources[number].slots
        first, end = (int(self._slots_per_window[number] * edge) for edge in (window, window + 1))
        while first < end:
            repeat, start = divmod(first, slots)
            places = np.arange(start, min(slots, start + end - first))
            yield repeat, places
            first += len(places)
