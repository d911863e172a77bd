"""Cut documents into pieces and pack the pieces into rows, from their lengths alone."""

from __future__ import annotations

import bisect
import hashlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from minimind_ds.data.shuffle import permuted

# One line a piece: the document, its first position there, and its number of positions.
Pieces = NDArray[np.int64]
DOCUMENT, START, LENGTH = range(3)


@dataclass(frozen=True)
class Rows:
    pieces: Pieces
    bounds: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, row: int) -> Pieces:
        return self.pieces[self.bounds[row] : self.bounds[row + 1]]

    def digest(self) -> str:
        return hashlib.sha256(self.pieces.astype("<i8").tobytes() + self.bounds.astype("<i8").tobytes()).hexdigest()[
            :16
        ]


def cut(documents: NDArray[np.int64], lengths: NDArray[np.int64], longest: int) -> Pieces:
    counts = -(-lengths // longest)
    starts = (np.arange(counts.sum()) - (np.cumsum(counts) - counts).repeat(counts)) * longest
    return np.stack([documents.repeat(counts), starts, np.minimum(lengths.repeat(counts) - starts, longest)], axis=1)


def pack(pieces: Pieces, sizes: NDArray[np.int64], width: int, *shuffle_key: int) -> Rows:
    """Best-fit decreasing; the rows are then shuffled, since they come out ordered by their longest piece."""
    order = np.argsort(-sizes, kind="stable")
    rows_with_room: dict[int, list[int]] = {}
    rooms: list[int] = []  # the keys of rows_with_room, sorted
    chosen, row_count = [], 0
    for size in sizes[order].tolist():
        at = bisect.bisect_left(rooms, size)
        if at == len(rooms):
            row, room = row_count, width
            row_count += 1
        else:
            room = rooms[at]
            row = rows_with_room[room].pop()
            if not rows_with_room[room]:
                del rows_with_room[room], rooms[at]
        chosen.append(row)
        if left := room - size:
            if left not in rows_with_room:
                bisect.insort(rooms, left)
            rows_with_room.setdefault(left, []).append(row)
    places = permuted(np.array(chosen, np.int64), row_count, *shuffle_key)
    bounds = np.concatenate([[0], np.cumsum(np.bincount(places, minlength=row_count))])
    return Rows(pieces[order][np.argsort(places, kind="stable")], bounds)
