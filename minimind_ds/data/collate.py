"""Read a micro-batch's tokens into tensors."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from minimind_ds.data.documents import IGNORE, Documents
from minimind_ds.data.layout import Layout

# Lists whose length depends on the data are padded to a multiple of this, so that compiled code meets few lengths.
LIST_BLOCK = 64


class MicroBatch(NamedTuple):
    """Rows of packed documents, and the targets among them."""

    inputs: Tensor  # [rows, length]
    positions: Tensor  # [rows, length]: from 0 in each document. A row's padding counts as one more document.
    offsets: Tensor  # [documents + padding]: where documents start in the flattened rows, then the total, repeated
    target_indices: Tensor  # [targets + padding]: the places in the flattened rows that have a target
    targets: Tensor  # [targets + padding]: the token that follows each of those places, then IGNORE

    def to(self, device: torch.device) -> MicroBatch:
        return MicroBatch(*(tensor.to(device, non_blocking=True) for tensor in self))

    def pinned(self) -> MicroBatch:
        return MicroBatch(*(tensor.pin_memory() for tensor in self))


def _padded(values: NDArray, filler: int) -> NDArray:
    """With at least one filler."""
    return np.pad(values, (0, LIST_BLOCK - len(values) % LIST_BLOCK), constant_values=filler)


def from_rows(inputs: NDArray[np.int64], targets: NDArray[np.int64], positions: NDArray[np.int64]) -> MicroBatch:
    """From three [rows, length] arrays, where a target of IGNORE is none."""
    offsets = _padded(np.flatnonzero(positions == 0).astype(np.int32), positions.size)
    indices = np.flatnonzero(targets != IGNORE)
    arrays = (inputs, positions, offsets, _padded(indices, 0), _padded(targets.ravel()[indices], IGNORE))
    return MicroBatch(*map(torch.from_numpy, arrays))


def collate(layout: Layout, documents: Documents) -> MicroBatch:
    """Read the pieces of `layout`, and pad them to its shape."""
    shape = (layout.height, layout.width)
    inputs, targets = np.zeros(shape, np.int64), np.full(shape, IGNORE, np.int64)
    positions = np.tile(np.arange(layout.width), (layout.height, 1))
    for row, pieces in enumerate(layout.rows):
        end = 0
        for document, start, length in pieces.tolist():
            inputs[row, end : end + length], targets[row, end : end + length] = documents.read(document, start, length)
            end += length
            positions[row, end:] = np.arange(layout.width - end)
    return from_rows(inputs, targets, positions)
