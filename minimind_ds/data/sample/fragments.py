"""Scatter rows of text into short fragments, which is how pretraining reads them until near its end.

The tokens of one document tell a model much the same. So a step learns more from many fragments than from a few whole
documents, and attention within a fragment is cheap.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from minimind_ds.data.sample.examples import Style
from minimind_ds.data.sample.packing import EXAMPLE, LENGTH, START, Rows, permuted
from minimind_ds.data.sample.transform import Occasion, Transform


@dataclass(frozen=True)
class Fragments(Transform):
    """A run's early rows are read in fragments of at most `length` tokens."""

    length: int

    def of_early_rows(self, rows: Rows, occasion: Occasion, window: int) -> Rows:
        return scattered(rows, self.length, occasion.seed, occasion.epoch, window)

    def style(self, style: Style, occasion: Occasion) -> Style:
        return style._replace(span=self.length) if occasion.is_early else style


def scattered(rows: Rows, span: int, *shuffle_key: int) -> Rows:
    """Returns the same targets in as many rows, with no piece across a multiple of `span` columns.

    The pieces are laid end to end and cut every `span` positions, and those stretches are dealt out like cards.
    """
    ends = np.cumsum(rows.pieces[:, LENGTH])
    total, starts = int(ends[-1]), ends - rows.pieces[:, LENGTH]
    cuts = np.union1d(starts, np.arange(0, total, span))  # [fragments]: where each begins
    source = np.searchsorted(starts, cuts, side="right") - 1
    fragments = np.stack(
        [rows.pieces[source, EXAMPLE], rows.pieces[source, START] + cuts - starts[source], np.diff(cuts, append=total)],
        axis=1,
    )
    # Only the last stretch may be short. It keeps its place, and so ends its row.
    whole = total // span
    place = np.append(permuted(np.arange(whole), whole, *shuffle_key), whole)[cuts // span]
    row = place % len(rows)
    _, counts = np.unique(row, return_counts=True)
    return Rows(fragments[np.lexsort((cuts, place, row))], np.append(0, np.cumsum(counts)))
