"""Read a micro-batch's tokens into tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from minimind_ds.config.batch import IGNORE
from minimind_ds.data.sample.examples import Readable, Segment
from minimind_ds.data.sample.layout import Layout
from minimind_ds.data.sample.packing import each_piece

# Lists whose length depends on the data are padded to a multiple of this, so that compiled code meets few lengths.
LIST_BLOCK = 64


class MicroBatch(NamedTuple):
    """Rows of packed segments, and the targets among them. A token that is neither padding nor a target is prompt."""

    inputs: Tensor  # [rows, length]
    row_lengths: Tensor  # [rows]: where each row's padding begins
    positions: Tensor  # [rows, length]: from 0 in each segment. A row's padding counts as one more segment.
    offsets: Tensor  # [segments + filler]: where segments start in the flattened rows, then the total, repeated
    target_indices: Tensor  # [targets + filler]: the places in the flattened rows that have a target, then 0
    targets: Tensor  # [targets + filler]: the token that follows each of those places, then IGNORE

    @property
    def is_padding(self) -> Tensor:
        """[rows, length]"""
        return torch.arange(self.inputs.shape[1], device=self.inputs.device) >= self.row_lengths[:, None]

    def to(self, device: torch.device) -> MicroBatch:
        """Copied to `device`, without waiting."""
        return MicroBatch(*(tensor.to(device, non_blocking=True) for tensor in self))

    def pinned(self) -> MicroBatch:
        """In page-locked memory, from which a GPU copies without making the host wait."""
        return MicroBatch(*(tensor.pin_memory() for tensor in self))


def _with_filler(values: NDArray, filler: int) -> NDArray:
    """Up to the next multiple of LIST_BLOCK, with at least one filler."""
    return np.concatenate([values, np.full(LIST_BLOCK - len(values) % LIST_BLOCK, filler, values.dtype)])


def batch_of(rows: Sequence[Sequence[Segment]], height: int, width: int) -> MicroBatch:
    """The segments of each row side by side, padded to [height, width]."""
    inputs = np.zeros((height, width), np.int64)
    targets = np.full((height, width), IGNORE, np.int64)
    positions = np.tile(np.arange(width), (height, 1))
    row_lengths = np.zeros(height, np.int64)
    for row, segments in enumerate(rows):
        end = 0
        for segment in segments:
            start, end = end, end + len(segment.inputs)
            inputs[row, start:end], targets[row, start:end] = segment
            positions[row, end:] = np.arange(width - end)
        row_lengths[row] = end
    target_indices = np.flatnonzero(targets != IGNORE)
    return MicroBatch(
        inputs=torch.from_numpy(inputs),
        row_lengths=torch.from_numpy(row_lengths),
        positions=torch.from_numpy(positions),
        offsets=torch.from_numpy(_with_filler(np.flatnonzero(positions == 0).astype(np.int32), positions.size)),
        target_indices=torch.from_numpy(_with_filler(target_indices, 0)),
        targets=torch.from_numpy(_with_filler(targets.ravel()[target_indices], IGNORE)),
    )


def collate(layout: Layout, examples: Readable) -> MicroBatch:
    """Read the pieces of `layout`, and pad them to its shape."""
    rows = [[segment for piece in each_piece(row) for segment in examples.read(piece)] for row in layout.rows]
    return batch_of(rows, layout.height, layout.width)
