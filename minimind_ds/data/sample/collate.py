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
    target_table: Tensor  # [3, targets + filler]: the three lists below, which reach the device in one copy
    segment_weights: Tensor  # [segments + filler]: `Segment.weight`, then 0. Padding is no segment here.

    @property
    def target_indices(self) -> Tensor:
        """The places in the flattened rows that have a target, then 0."""
        return self.target_table[0]

    @property
    def targets(self) -> Tensor:
        """The token that follows each of those places, then IGNORE."""
        return self.target_table[1]

    def sum_by_segment(self, by_target: Tensor) -> Tensor:
        """[targets + filler] to the shape of `segment_weights`. The filler's values must be 0."""
        return by_target.new_zeros(len(self.segment_weights)).index_add(0, self.target_table[2], by_target)

    @property
    def targets_by_segment(self) -> Tensor:
        """How many each has, in the shape of `segment_weights`. The filler counts 1, so that one may divide by it."""
        return self.sum_by_segment((self.targets != IGNORE).float()).clamp(min=1)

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
    segment_numbers = np.zeros((height, width), np.int64)
    weights: list[float] = []
    for row, segments in enumerate(rows):
        end = 0
        for segment in segments:
            start, end = end, end + len(segment.inputs)
            inputs[row, start:end], targets[row, start:end] = segment.inputs, segment.targets
            segment_numbers[row, start:end] = len(weights)
            weights.append(segment.weight)
            positions[row, end:] = np.arange(width - end)
        row_lengths[row] = end
    target_indices = np.flatnonzero(targets != IGNORE)
    target_lists = [
        _with_filler(target_indices, 0),
        _with_filler(targets.ravel()[target_indices], IGNORE),
        _with_filler(segment_numbers.ravel()[target_indices], 0),
    ]
    return MicroBatch(
        inputs=torch.from_numpy(inputs),
        row_lengths=torch.from_numpy(row_lengths),
        positions=torch.from_numpy(positions),
        offsets=torch.from_numpy(_with_filler(np.flatnonzero(positions == 0).astype(np.int32), positions.size)),
        target_table=torch.from_numpy(np.stack(target_lists)),
        segment_weights=torch.from_numpy(_with_filler(np.array(weights, np.float32), 0)),
    )


def collate(layout: Layout, examples: Readable) -> MicroBatch:
    """Read the pieces of `layout`, and pad them to its shape."""
    rows = [[segment for piece in each_piece(row) for segment in examples.read(piece)] for row in layout.rows]
    return batch_of(rows, layout.height, layout.width)
