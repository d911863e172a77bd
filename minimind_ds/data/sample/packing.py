"""Cut examples into pieces and pack the pieces into rows, from their lengths alone."""

from __future__ import annotations

import bisect
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

ROUNDS = 6


def mixed(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The SplitMix64 finaliser."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def permuted(places: NDArray[np.int64], count: int, *key: int) -> NDArray[np.int64]:
    """What stands at `places` in the shuffle of range(count) that `key` names."""
    digest = hashlib.sha512(",".join(map(str, key)).encode()).digest()
    round_keys = np.frombuffer(digest, "<u8", ROUNDS)
    half_bits = np.uint64(max(1, ((count - 1).bit_length() + 1) // 2))
    low_half = (np.uint64(1) << half_bits) - np.uint64(1)
    values, pending = places.astype(np.uint64), np.arange(len(places))
    # A Feistel network permutes a power of four; applied again until the value is in range, it permutes `count`.
    while len(pending):
        left, right = values[pending] >> half_bits, values[pending] & low_half
        for round_key in round_keys:
            left, right = right, left ^ (mixed(right + round_key) & low_half)
        values[pending] = (left << half_bits) | right
        pending = pending[values[pending] >= count]
    return values.astype(np.int64)


class Piece(NamedTuple):
    """A piece is as much of one example as goes into one row."""

    example: int  # its id
    start: int  # the piece's first position in the example
    length: int  # in positions


Pieces = NDArray[np.int64]  # [pieces, 3]: one `Piece` a line
EXAMPLE, START, LENGTH = range(3)


def each_piece(pieces: Pieces) -> Iterator[Piece]:
    """The lines of `pieces`, with named fields."""
    return map(Piece._make, pieces.tolist())


@dataclass(frozen=True)
class Rows:
    """Pieces, grouped into rows."""

    pieces: Pieces
    bounds: NDArray[np.int64]  # [rows + 1]: where each row starts in `pieces`, then the total

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, row: int) -> Pieces:
        return self.pieces[self.bounds[row] : self.bounds[row + 1]]

    @staticmethod
    def joined(parts: Sequence[Rows]) -> Rows:
        """The rows of all `parts`, one after another."""
        pieces = np.concatenate([np.zeros((0, 3), np.int64), *(part.pieces for part in parts)])
        counts = np.concatenate([np.zeros(1, np.int64), *(np.diff(part.bounds) for part in parts)])
        return Rows(pieces, np.cumsum(counts))

    def reordered(self, order: NDArray[np.int64]) -> Rows:
        """Returns a copy with row `order[i]` in place i."""
        counts = np.diff(self.bounds)[order]
        pieces = self.pieces[self.bounds[order].repeat(counts) + numbers_within(counts)]
        return Rows(pieces, np.append(0, np.cumsum(counts)))

    def digest(self) -> str:
        """A hash by which a checkpoint knows that the plan is still the same."""
        plan = self.pieces.astype("<i8").tobytes() + self.bounds.astype("<i8").tobytes()
        return hashlib.sha256(plan).hexdigest()[:16]


def numbers_within(counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """0 to below each count, one run after another: [2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(counts.sum()) - (np.cumsum(counts) - counts).repeat(counts)


def cut(ids: NDArray[np.int64], lengths: NDArray[np.int64], longest: int) -> Pieces:
    """Each example as pieces of `longest` positions, and a shorter last one."""
    counts = -(-lengths // longest)  # [examples]: rounded up
    starts = numbers_within(counts) * longest  # [pieces]
    return np.stack([ids.repeat(counts), starts, np.minimum(lengths.repeat(counts) - starts, longest)], axis=1)


def pack(pieces: Pieces, sizes: NDArray[np.int64], width: int, *shuffle_key: int) -> Rows:
    """Rows of at most `width`, in a shuffled order: packing leaves them ordered by their longest piece."""
    longest_first = np.argsort(-sizes, kind="stable")
    row_of_piece, row_count = _best_fit(sizes[longest_first].tolist(), width)
    row_of_piece = permuted(row_of_piece, row_count, *shuffle_key)
    bounds = np.concatenate([[0], np.cumsum(np.bincount(row_of_piece, minlength=row_count))])
    return Rows(pieces[longest_first][np.argsort(row_of_piece, kind="stable")], bounds)


def _best_fit(sizes: list[int], width: int) -> tuple[NDArray[np.int64], int]:
    """Best-fit bin packing: each piece goes to the fullest row that has room. Returns its row, and how many rows."""
    rows_with_room: dict[int, list[int]] = {}
    rooms: list[int] = []  # the keys of rows_with_room, sorted
    row_of_piece = []
    row_count = 0
    for size in sizes:
        index = bisect.bisect_left(rooms, size)
        if index == len(rooms):
            row, room = row_count, width
            row_count += 1
        else:
            room = rooms[index]
            row = rows_with_room[room].pop()
            if not rows_with_room[room]:
                del rows_with_room[room], rooms[index]
        row_of_piece.append(row)
        room -= size
        if room:
            if room not in rows_with_room:
                bisect.insort(rooms, room)
            rows_with_room.setdefault(room, []).append(row)
    return np.array(row_of_piece, np.int64), row_count
