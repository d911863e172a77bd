"""Lay several replies out after one copy of their prompt, as in Prefix Grouper (Liu et al., 2025).

Each reply attends to the prompt and to itself, so losses and gradients are those of a copy for each.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from minimind_ds.config.batch import IGNORE, ceil_div
from minimind_ds.data.sample.examples import Ids, Segment, Style
from minimind_ds.data.sample.packing import EXAMPLE, Piece, Pieces, cut, pack
from minimind_ds.data.sample.sampler import Step

WIDTH_STEP = 32


def _after_one_prompt(group: Sequence[Segment], max_seq_len: int, shares: bool) -> Iterator[list[Segment]]:
    """The pieces of a group. Where a row is full, the next piece has the prompt again."""
    # The prompt's last token is an input to each reply's first target, so it belongs to the replies.
    prompts = [segment.inputs[: (segment.targets != IGNORE).argmax()].tolist() for segment in group]
    shared = len(os.path.commonprefix(prompts)) if shares else 0
    piece, length = [group[0]], len(group[0].inputs)
    for segment in group[1:]:
        length += len(segment.inputs) - shared
        if length > max_seq_len:
            yield piece
            piece, length = [segment], len(segment.inputs)
        else:
            piece.append(
                segment._replace(inputs=segment.inputs[shared:], targets=segment.targets[shared:], shared=shared)
            )
    yield piece


class Replies:
    """A step's groups of replies, packed into `rows`."""

    def __init__(self, groups: Sequence[Sequence[Segment]], max_seq_len: int, shares: bool) -> None:
        self._pieces = [piece for group in groups for piece in _after_one_prompt(group, max_seq_len, shares)]
        self._targets = np.array([sum((one.targets != IGNORE).sum() for one in piece) for piece in self._pieces])
        lengths = np.array([sum(len(one.inputs) for one in piece) for piece in self._pieces])
        assert lengths.max() <= max_seq_len, "the limits on prompts and episodes keep each within one row"
        pieces = cut(np.arange(len(lengths)), lengths, max_seq_len)
        # The narrowest rows that are well filled, since a kernel with a mask pays for a row's whole width.
        widths = [min(max_seq_len, WIDTH_STEP * ceil_div(int(lengths.max()) * times, WIDTH_STEP)) for times in (1, 2)]
        packings = {width: pack(pieces, lengths, width) for width in widths}
        self.max_seq_len = min(packings, key=lambda width: width * len(packings[width]))
        self.rows = [packings[self.max_seq_len][row] for row in range(len(packings[self.max_seq_len]))]

    def read(self, piece: Piece) -> list[Segment]:
        return self._pieces[piece.example]

    def targets_of(self, pieces: Pieces) -> Ids:
        return self._targets[pieces[:, EXAMPLE]]


def step_of_replies(planned: Step, groups: Sequence[Sequence[Segment]], shares: bool) -> Step:
    """Returns a step to take in place of the sampler's step. Each segment of a group has the whole prompt."""
    replies = Replies(groups, planned.examples.max_seq_len, shares)
    return replace(planned, examples=replies, rows=replies.rows, style=Style(shares_prompts=shares), planned=planned)
