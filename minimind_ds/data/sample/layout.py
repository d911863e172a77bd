"""Divide a step among ranks and micro-batches. This changes speed and memory, never the update."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from minimind_ds.config.batch import BatchSize, ceil_div
from minimind_ds.config.settings import Batching
from minimind_ds.data.sample.packing import LENGTH, Pieces

FILLER_WIDTH = 8
MIN_WIDTH = 2


@dataclass(frozen=True)
class Layout:
    """One micro-batch: its rows, and the shape that they are padded to."""

    rows: list[Pieces]
    height: int
    width: int

    @property
    def real_positions(self) -> int:
        """Those that are not padding."""
        return sum(int(row[:, LENGTH].sum()) for row in self.rows)


def lay_out(
    rows: list[Pieces], size: BatchSize, batching: Batching, max_seq_len: int, one_shape: bool = True
) -> list[list[Layout]]:
    """Each rank's micro-batches: equally many on every rank, and at least one."""
    height = size.micro_batch_size
    if batching == "bucketed":
        groups = _buckets(np.concatenate(rows), height * max_seq_len)
        # FlashAttention takes a batch that is one position wide for decoding, and the compiler for a new shape.
        layouts = [Layout(list(group[:, None]), len(group), max(MIN_WIDTH, int(group[0, LENGTH]))) for group in groups]
        filler = Layout([], 1, min(FILLER_WIDTH, max_seq_len))
    else:
        lines = rows if batching == "packed" else list(np.concatenate(rows)[:, None])
        count = min(len(lines), ceil_div(len(lines), height * size.ranks) * size.ranks)
        shares = [lines[index::count] for index in range(count)]
        # Packed micro-batches all have one shape, so the blocks compile once.
        one_shape = one_shape and batching == "packed"
        layouts = [Layout(share, height if one_shape else len(share), max_seq_len) for share in shares]
        filler = Layout([], height if one_shape else 1, max_seq_len)
    layouts += [filler] * (-len(layouts) % size.ranks)
    return [layouts[rank :: size.ranks] for rank in range(size.ranks)]


def _buckets(pieces: Pieces, budget: int) -> list[Pieces]:
    """Sort by length, and cut the list into micro-batches within the budget.

    Dynamic programming finds the cuts with the least cost: the padded positions, plus budget / 8 for each micro-batch.
    """
    pieces = pieces[np.argsort(-pieces[:, LENGTH], kind="stable")]
    lengths, count = np.maximum(MIN_WIDTH, pieces[:, LENGTH]).tolist(), len(pieces)
    cost, ends = np.zeros(count + 1, np.int64), [0] * count
    for start in reversed(range(count)):
        heights = np.arange(1, min(count - start, budget // lengths[start]) + 1)
        totals = heights * lengths[start] + cost[start + heights]
        best = int(totals.argmin())
        cost[start], ends[start] = totals[best] + budget // 8, start + best + 1
    groups, start = [], 0
    while start < count:
        groups.append(pieces[start : ends[start]])
        start = ends[start]
    return groups


def fill(layouts: list[list[Layout]]) -> float:
    """Real positions over computed ones."""
    flat = [layout for own in layouts for layout in own]
    return sum(layout.real_positions for layout in flat) / sum(layout.height * layout.width for layout in flat)


def split(layouts: list[Layout], budget: int) -> list[Layout]:
    """Returns the same rows in micro-batches of at most `budget` positions, with no other rank involved."""
    smaller = []
    for layout in layouts:
        height = min(layout.height, max(1, budget // layout.width))
        for start in range(0, max(1, len(layout.rows)), height):
            smaller.append(Layout(layout.rows[start : start + height], height, layout.width))
    return smaller
