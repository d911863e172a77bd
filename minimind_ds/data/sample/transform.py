"""The one way in which a run's steps differ from its plain examples. Validation has no transforms."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from minimind_ds.data.sample.examples import Ids, Readable, Segment, Style
from minimind_ds.data.sample.packing import Piece, Pieces, Rows


class Occasion(NamedTuple):
    """This is all that a transform's chances go by, beside the piece.

    So they are the same on any rank, and after a resume.
    """

    seed: int
    epoch: int
    is_early: bool = False  # whether the step is among the run's `early_tokens`
    place: object = None  # stands in for the epoch of a mixture, which never ends

    def chance_for(self, piece: Piece) -> tuple[int, random.Random]:
        """Returns a key for the piece's dropout, and a generator for whatever else is drawn for it."""
        chance = random.Random(f"{self.seed} {self.place or self.epoch} {piece.example} {piece.start}")
        return chance.getrandbits(62), chance


Read = Callable[[Piece], list[Segment]]


class Transform:
    """A subclass overrides the methods that it needs. None of them may change the number of targets."""

    def before_packing(self, pieces: Pieces, occasion: Occasion) -> Pieces:
        """Returns a window's pieces, with the lengths that `read` will give them."""
        return pieces

    def of_early_rows(self, rows: Rows, occasion: Occasion, window: int) -> Rows:
        """Returns as many rows, in place of a window's early ones."""
        return rows

    def style(self, style: Style, occasion: Occasion) -> Style:
        """Returns what a step's micro-batches need."""
        return style

    def read(self, plain: Read, piece: Piece, occasion: Occasion) -> list[Segment]:
        """Returns the piece's tokens. `plain` gives them as they are without this transform."""
        return plain(piece)


@dataclass
class Transformed:
    """One step's examples, read through a transform."""

    examples: Readable
    transform: Transform
    occasion: Occasion

    def __post_init__(self) -> None:
        self.max_seq_len = self.examples.max_seq_len

    def targets_of(self, pieces: Pieces) -> Ids:
        return self.examples.targets_of(pieces)

    def read(self, piece: Piece) -> list[Segment]:
        return self.transform.read(self.examples.read, piece, self.occasion)


@dataclass(frozen=True)
class DropoutKeys(Transform):
    """Gives each piece the key from which the model works out its dropout."""

    share: float

    def style(self, style: Style, occasion: Occasion) -> Style:
        return style._replace(dropout=self.share)

    def read(self, plain: Read, piece: Piece, occasion: Occasion) -> list[Segment]:
        key, _ = occasion.chance_for(piece)
        return [segment._replace(key=key) for segment in plain(piece)]
